"""What a store in S3 asks of its server, counted by a small one on loopback.

`tests/deploy/bucket.py` runs the store against a real server.
"""

import gzip
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
import s3fs

from fixtures.environment import ROOT
from fixtures.processes import Server, recurra
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS
from recurra.client import Client, errors
from recurra.io.files import read_lines
from recurra.runtime.device import Device
from recurra.store.store import Store

MODELS = ROOT / "tests/formats/1"
NAMES = ["classify-step", "classify-whole", "tag-step", "tag-whole"]
URL = "s3://bucket/team/models"


class S3(ThreadingHTTPServer):
    """One bucket, whose only access key has rights to `team/` alone."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.requests = {}, []
        self.denied = set()  # methods
        self.before_put = lambda key: None  # may give a status and a code to answer with

    def copy_in(self, folder, to):
        for file in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.objects[f"team/models/{to}/{file.relative_to(folder)}"] = file.read_bytes()

    def remove(self, folder):
        for key in [key for key in self.objects if key.startswith(f"team/models/{folder}/")]:
            del self.objects[key]

    def count(self, action):
        self.requests.clear()
        action()
        return len(self.requests)


def etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # a PUT waits for "100 Continue"
    disable_nagle_algorithm = True

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, code):
        self.answer(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())

    def serve(self):
        s3, url = self.server, urlsplit(self.path)
        bucket, _, key = unquote(url.path)[1:].partition("/")
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        s3.requests.append((self.command, self.path))
        if "Credential=team/" not in self.headers["Authorization"]:
            self.refuse(403, "InvalidAccessKeyId")
        elif bucket != "bucket":
            self.refuse(404, "NoSuchBucket")
        elif self.command in s3.denied or not (key or query.get("prefix", "")).startswith("team/"):
            self.refuse(403, "AccessDenied")
        elif not key:
            self.list(query)
        elif self.command == "PUT":
            self.put(key, body)
        elif self.command == "DELETE":
            s3.objects.pop(key, None)
            self.answer(204)
        elif (data := s3.objects.get(key)) is None:
            self.refuse(403, "AccessDenied")  # as for any who may not list the whole bucket
        elif span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.answer(206, data[first : last + 1], ETag=etag(data))
        else:
            self.answer(200, data, ETag=etag(data))

    do_GET = do_HEAD = do_PUT = do_DELETE = serve

    def put(self, key, body):
        if refusal := self.server.before_put(key):
            self.refuse(*refusal)
        elif self.headers["If-None-Match"] and key in self.server.objects:
            self.refuse(412, "PreconditionFailed")
        else:
            self.server.objects[key] = body
            self.answer(200, ETag=etag(body))

    def list(self, query):
        prefix, entries = query["prefix"], {}
        for key, data in self.server.objects.copy().items():
            folder, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and query.get("delimiter"):
                entries[f"{prefix}{folder}/"] = f"<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>"  # fmt: skip
            elif key.startswith(prefix):
                entries[key] = f"<Contents><Key>{key}</Key><Size>{len(data)}</Size><ETag>{etag(data)}</ETag><LastModified>2025-01-01T00:00:00.000Z</LastModified></Contents>"  # fmt: skip
        keys = sorted(key for key in entries if key > query.get("continuation-token", ""))
        page = keys[: int(query.get("max-keys", 1000))]
        xml = f"<KeyCount>{len(page)}</KeyCount>" + "".join(entries[key] for key in page)
        if page != keys:
            xml += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{page[-1]}</NextContinuationToken>"
        self.answer(200, f"<ListBucketResult>{xml}</ListBucketResult>".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def s3(monkeypatch):
    with S3() as server:
        settings = {
            "ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "ACCESS_KEY_ID": "team",
            "SECRET_ACCESS_KEY": "dummy",
            "EC2_METADATA_DISABLED": "true",
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in NAMES:
            server.copy_in(MODELS / name, name)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        s3fs.S3FileSystem.clear_instance_cache()
        server.shutdown()


def served():
    catalog = Catalog(Store(URL), Device(), LIMITS, serving=True)
    catalog.refresh(60)
    return catalog


def polls(s3, catalog, count):
    return [s3.count(lambda: catalog.refresh(60)) for _ in range(count)]


def test_an_unchanged_store_costs_one_request_a_poll_and_changes_by_hand_are_seen(s3):
    catalog = served()
    assert polls(s3, catalog, 3) == [1, 1, 1]
    s3.objects["team/models/notes/today.txt"] = b"no model's file"
    assert polls(s3, catalog, 1) == [1]

    s3.copy_in(MODELS / "tag-whole/1", "tag-step/2")
    s3.objects["team/models/tag-step/live"] = b"2\n"
    s3.copy_in(MODELS / "classify-whole/1", "classify-step/1")
    s3.remove("tag-whole")
    catalog.refresh(60)
    assert catalog.loaded("tag-step").info.version == 2
    assert catalog.loaded("classify-step@1").digest == catalog.loaded("classify-whole").digest
    assert catalog.loaded("tag-whole") is catalog.loaded("tag-whole@1") is None
    assert polls(s3, catalog, 2) == [1, 1]


def test_a_store_of_many_versions_costs_two_requests_a_poll(s3):
    for version in range(2, 170):  # three pages
        s3.copy_in(MODELS / "tag-step/1", f"tag-step/{version}")
    catalog = served()
    polls(s3, catalog, 2)
    assert polls(s3, catalog, 4) == [2] * 4
    for version in (99, 3, 98):
        Store(URL).promote("tag-step", version)
        catalog.refresh(60)
        assert catalog.loaded("tag-step").info.version == version
    polls(s3, catalog, 3)
    s3.remove("tag-whole")
    polls(s3, catalog, 6)
    assert catalog.loaded("tag-whole") is None
    assert polls(s3, catalog, 3) == [2] * 3


def test_a_change_is_not_lost_when_reading_it_fails(s3):
    catalog = served()
    s3.copy_in(MODELS / "tag-whole/1", "tag-step/1")
    read, catalog.store.backend.read = (
        catalog.store.backend.read,
        Store("s3://bucket/other").backend.read,
    )
    with pytest.raises(errors.Unavailable):
        catalog.refresh(60)
    catalog.store.backend.read = read
    catalog.refresh(60)
    assert catalog.loaded("tag-step").digest == catalog.loaded("tag-whole").digest


def test_with_no_server_a_bucket_is_asked_every_few_seconds_and_may_be_down(s3):
    now = [0.0]
    catalog = Catalog(Store(URL), Device(), LIMITS, clock=lambda: now[0])
    first = catalog.get("tag-step")
    assert s3.count(lambda: [catalog.get("tag-step") for _ in range(50)]) == 1
    s3.copy_in(MODELS / "tag-whole/1", "tag-step/1")
    now[0], s3.denied = 3, {"GET"}
    assert catalog.get("tag-step") is first
    now[0], s3.denied = 60, set()
    assert catalog.get("tag-step").digest == catalog.get("tag-whole").digest


def test_rights_to_the_prefix_are_enough(s3):
    with Server(URL) as server, Client(server.address) as client:
        assert [info.name for info in client.models()] == NAMES
    store = Store(URL)
    assert store.publish("new", store.read("tag-step", 1)) == 1
    store.remove("new", 1)
    assert store.names() == NAMES


@pytest.mark.parametrize(
    "key, url, message",
    [
        ("wrong", URL, "AWS_ACCESS_KEY_ID is wrong"),
        ("team", "s3://bucket/other", "access is denied"),
        ("team", "s3://nowhere/team", "does not exist"),
    ],
)
def test_serve_says_why_it_cannot_use_a_store(s3, monkeypatch, key, url, message):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
    said = recurra("serve", "--models", url, "--listen", "127.0.0.1:0", check=False).stderr
    assert url in said and message in said


def test_a_bucket_is_checked_for_writing_and_left_as_it_was(s3):
    before = s3.objects.copy()
    Store(URL).check_writable()
    assert s3.objects == before
    with pytest.raises(errors.SetupError, match=r"s3://nowhere/team: NoSuchBucket"):
        Store("s3://nowhere/team").check_writable()
    s3.denied = {"PUT"}
    with pytest.raises(errors.Unavailable, match=f"{URL}: access is denied"):
        Store(URL).check_writable()
    s3.denied = {"DELETE"}
    Store(URL).check_writable()
    with pytest.raises(errors.Unavailable, match="access is denied"):
        Store(URL).remove("tag-step", 1)


@pytest.mark.parametrize("rival_wins", [False, True])
def test_a_claim_is_tried_again_after_a_conflict(s3, rival_wins):
    def conflict(key):
        s3.before_put = lambda _: None
        if rival_wins:
            s3.objects[key] = b"rival"
        return 409, "ConditionalRequestConflict"

    s3.before_put = conflict
    assert Store(URL).backend.create("claim", b"ours") == (not rival_wins)
    assert s3.objects["team/models/claim"] == (b"rival" if rival_wins else b"ours")


@pytest.mark.parametrize("name, pack", [("a.txt", bytes), ("a.txt.gz", gzip.compress)])
def test_a_file_is_read_in_large_blocks(s3, name, pack):
    lines = [hashlib.sha256(b"%d" % n).hexdigest() for n in range(8000)]
    s3.objects[f"team/{name}"] = pack("\n".join(lines).encode())
    assert [line for _, line in read_lines(f"s3://bucket/team/{name}")] == lines
    assert [method for method, _ in s3.requests] == ["HEAD", "GET"]


def test_a_file_that_the_keys_cannot_read_is_a_clear_error(s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    with pytest.raises(errors.BadInput, match=r"cannot read s3://bucket/team/a: .*keys are wrong"):
        list(read_lines("s3://bucket/team/a"))
