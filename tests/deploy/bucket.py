"""The store's own tests, and a server and a training run, on a real S3 server."""

import itertools
import json
import socket

import pytest
import s3fs

from fixtures.deployment import tool
from fixtures.environment import ROOT
from fixtures.processes import Server, eventually, free_address, recurra
from fixtures.store_contract import *  # noqa: F403
from fixtures.text import column_text
from recurra.client import Client, errors
from recurra.store.store import Store

_numbers = itertools.count()


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("s3"), free_address()
    rights = {
        "dummy": ["Admin", "Read", "List", "Write"],
        "team": [f"{action}:models/team/*" for action in ("Read", "List", "Write")],
    }
    identities = [
        {"name": key, "actions": actions, "credentials": [{"accessKey": key, "secretKey": "dummy"}]}
        for key, actions in rights.items()
    ]
    (folder / "keys.json").write_text(json.dumps({"identities": identities}))
    ports = [
        f"-{part}.port{kind}={free_address().split(':')[1]}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports[-2] = f"-s3.port={address.split(':')[1]}"
    options = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        f"-s3.config={folder}/keys.json",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
    ]
    with (
        tool("weed", "server", f"-dir={folder}", *ports, *options, log=folder / "log"),
        pytest.MonkeyPatch.context() as patch,
    ):
        settings = {
            "ENDPOINT_URL": f"http://{address}",
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "EC2_METADATA_DISABLED": "true",
        }
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0

        eventually(listening, 90)
        s3fs.S3FileSystem().mkdir("models")
        yield "s3://models"


@pytest.fixture
def root(bucket):
    return f"{bucket}/store-{next(_numbers)}"


def test_a_server_follows_a_bucket_that_a_run_publishes_to(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    s3fs.S3FileSystem().pipe_file("models/train.txt", column_text(100).encode())
    recurra("models", "copy", ROOT / "tests/formats/1", "--models", root)
    with Server(root, "--poll-s", 0.2) as server, Client(server.address) as client:
        assert client.model("tag-step").version == 1
        train = ["--train", "s3://models/train.txt", "--set", "hidden=16", "--set", "epochs=5"]
        assert (
            recurra("train", "tag", "--name", "tag-step", "--models", root, *train).stdout
            == "tag-step@2\n"
        )
        eventually(lambda: client.model("tag-step").version == 2)
        assert [token.label for token in client.predict("tag-step", "the dog").tokens] == [
            "DET",
            "NOUN",
        ]
        recurra("models", "rollback", "tag-step", "--models", root)
        eventually(lambda: client.model("tag-step").version == 1)


def test_keys_for_one_prefix_publish_and_serve(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "team")
    recurra("models", "copy", ROOT / "tests/formats/1", "--models", f"{bucket}/team")
    with Server(f"{bucket}/team") as server, Client(server.address) as client:
        assert client.model("tag-step").version == 1
    assert "access is denied" in recurra("serve", "--models", f"{bucket}/other", check=False).stderr


def test_polls_go_through_a_listing_of_several_pages(root, monkeypatch):
    monkeypatch.setattr("recurra.store.bucket.POLLED_KEYS", 4)
    store = Store(root)
    for name in ("m", "m-2", "m.3") * 2:
        store.publish(name, bundle())  # noqa: F405

    def polls():
        return [store.poll() for _ in range(12)]

    assert any(polls()) and not any(polls())
    store.roll_back("m.3")
    assert polls()[0] and not any(polls())
    store.backend.remove("m-2/1/a.bin")
    assert any(polls() + polls()) and not any(polls())


def test_a_missing_bucket_and_a_wrong_key_are_clear_errors(root, monkeypatch):
    assert "does not exist" in recurra("serve", "--models", "s3://nowhere", check=False).stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for command in ("models", "serve"):
        said = recurra(command, "--models", root, check=False).stderr
        assert f"cannot use the store {root}" in said and "AWS_SECRET_ACCESS_KEY is wrong" in said
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(errors.Unavailable):
        Store(root).names()
    s3fs.S3FileSystem.clear_instance_cache()
