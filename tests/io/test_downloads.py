"""Reading URLs and archives, from a web server and a proxy on loopback."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import aiohttp
import pytest
from fsspec.implementations.http import HTTPFileSystem

from fixtures.web import TEXT, read, serving
from recurra.core.errors import BadInput, TooLarge
from recurra.io.files import locate, read_lines
from recurra.io.vectors import width_of
from recurra.tasks.base import Pack
from recurra.tasks.tag import conllu
from recurra.tasks.tag.recipe import TagRecipe

SIGNED = "?X-Amz-Credential=a%2Fb/c&X-Amz-Signature=secret%3D"


@pytest.fixture
def web(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with serving() as server:
        yield server


@pytest.fixture(params=["file", "url"])
def source_of(request, web, tmp_path):
    def put(name, data):
        web.files[f"/{name}"] = data
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name) if request.param == "file" else f"{web.url}/{name}{SIGNED}"

    return put


def zipped(*names):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, TEXT if name.endswith("/a.txt") else b"")
    return data.getvalue()


def tarred(*names):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            member.size = len(TEXT) * name.endswith("/a.txt")
            archive.addfile(member, io.BytesIO(TEXT))
    return data.getvalue()


ARCHIVES = [("a.zip", zipped), ("a.tar.gz", tarred), ("a.tgz", tarred)]
COMPRESSED = [("a.gz", gzip.compress), ("a.bz2", bz2.compress), ("a.xz", lzma.compress)]


@pytest.mark.parametrize("name, compress", COMPRESSED)
def test_a_file_is_decompressed_by_its_path(source_of, name, compress):
    assert read(source_of(name, compress(TEXT))) == TEXT


@pytest.mark.parametrize("name, pack", ARCHIVES)
def test_an_archive_of_one_file_gives_it(source_of, name, pack):
    members = ["d/", "__MACOSX/d/._a.txt", "d/.DS_Store", "d/._a.txt", "d/a.txt"]
    assert read(source_of(name, pack(*members))) == TEXT


@pytest.mark.parametrize("name, pack", ARCHIVES)
def test_an_archive_of_several_files_or_none_is_refused(source_of, name, pack):
    with pytest.raises(BadInput, match=r"holds 2 files \(README, d/a.txt\)"):
        read(source_of(name, pack("README", "d/", "d/a.txt")))
    with pytest.raises(BadInput, match="holds no file"):
        read(source_of(name, pack("d/")))


@pytest.mark.parametrize("name", ["a.gz", "a.bz2", "a.xz", "a.zip", "a.tar.gz"])
def test_a_damaged_archive_is_a_clear_error(source_of, name):
    with pytest.raises(BadInput, match=rf"cannot read .*{name}: \w"):
        read(source_of(name, b"this was never compressed"))


def test_a_signed_url_is_sent_once_as_it_was_written(web):
    web.files = {"/é 1.txt": f"/b{SIGNED}", "/b": TEXT}
    assert read(f"{web.url}/é 1.txt{SIGNED}&name=x.gz") == TEXT
    assert web.requests == [f"/%C3%A9%201.txt{SIGNED}&name=x.gz", f"/b{SIGNED}"]
    assert locate("1.wav", f"{web.url}/d/list.csv{SIGNED}") == f"{web.url}/d/1.wav"


def test_a_signature_is_no_part_of_the_name_of_a_file(web):
    url = f"{web.url}/d/a.conllu.gz{SIGNED}"
    assert conllu.looks_like(url, [])
    assert Pack.of([url], "train").source == "train/1-a.conllu"
    assert TagRecipe(vectors=url).stored()["vectors"] == "a.conllu.gz"
    web.files["/vectors.bin"] = b"1 2\nword " + bytes(8)
    assert width_of(f"{web.url}/vectors.bin{SIGNED}") == 2


@pytest.mark.parametrize(
    "content, reason",
    [
        (None, "the server answered 403 Forbidden"),
        (f"/a{SIGNED}", "redirects without end"),
        ([TEXT[:3]], "cut short"),
        (b"\xff", "not UTF-8"),
        (bytes(2000), "over the limit"),
    ],
    ids=["denied", "loop", "cut", "undecodable", "large"],
)
def test_a_failure_gives_its_reason_and_no_secret(web, content, reason):
    web.files["/a"] = content
    url = web.url.replace("://", "://user:secret@") + f"/a{SIGNED}"
    with pytest.raises((BadInput, TooLarge), match=reason) as raised:
        list(read_lines(url))
        read(url)
    assert f"{web.url}/a" in str(raised.value) and "secret" not in str(raised.value)


def test_a_download_has_no_limit_on_its_whole_time(web, monkeypatch):
    # aiohttp's own five minutes, made short.
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.2))
    HTTPFileSystem.clear_instance_cache()
    web.files["/slow"] = [TEXT[:3], 0.5, TEXT[3:]]
    try:
        assert read(f"{web.url}/slow") == TEXT
    finally:
        HTTPFileSystem.clear_instance_cache()


def test_a_stalled_download_ends_and_says_so(web, monkeypatch):
    monkeypatch.setattr("recurra.io.downloads.STALL_LIMIT_S", 0.3)
    web.files["/stalls"] = [TEXT[:3], 5]
    with pytest.raises(BadInput, match=r"stalls: the download stalled: nothing arrived for 0\.3 s"):
        read(f"{web.url}/stalls")


def test_the_proxy_variables_are_honoured(web, monkeypatch):
    with serving() as proxy:
        web.files["/a"], proxy.files["/a"] = b"direct", b"by proxy"
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert read(f"{web.url}/a") == b"by proxy"
        monkeypatch.delenv("HTTP_PROXY")
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        with pytest.raises(BadInput, match="the proxy answered 407"):
            read(f"https://127.0.0.1:{web.server_port}/a")
        assert proxy.requests == [f"{web.url}/a", f"127.0.0.1:{web.server_port}"]
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert read(f"{web.url}/a") == b"direct"
