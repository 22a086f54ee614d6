import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from recurra.core.errors import BadInput, DamagedModel, SetupError, Unavailable, UnknownModel
from recurra.store.listing import list_models
from recurra.store.manifest import FORMAT, Bundle, Manifest, checksum
from recurra.store.store import Store


def bundle(data=b"weights"):
    return Bundle(Manifest(task="tag", recipe={}, files={"a.bin": checksum(data)}), {"a.bin": data})


@pytest.fixture
def root(tmp_path):
    return tmp_path


@pytest.fixture
def store(root):
    made = Store(root)
    made.publish("m", bundle())
    return made


def test_versions_and_the_live_pointer(store):
    assert store.publish("m", bundle(b"two")) == 2
    assert store.publish("m", bundle(b"three"), promote=False) == 3
    assert store.resolve("m") == ("m", 2)
    assert store.read(*store.resolve("m@3")) == bundle(b"three")


def test_publishers_never_share_a_version(store):
    with ThreadPoolExecutor(8) as pool:
        taken = list(pool.map(lambda n: store.publish("m", bundle(b"%d" % n)), range(24)))
    assert [store.read("m", version) for version in taken] == [bundle(b"%d" % n) for n in range(24)]


def test_a_failed_publish_leaves_nothing(store):
    with pytest.raises((TypeError, Unavailable)):
        store.publish("m", Bundle(bundle().manifest, {"a.bin": b"fine", "b.bin": None}))
    assert (store.versions("m"), store.live("m"), store.backend.list("m/2")) == ([1], 1, [])


def test_a_version_is_unseen_until_whole_and_a_publisher_that_returns_finishes_it(store):
    write = store.backend.write

    def die_before(end):
        def dying(path, data):
            if path.endswith(end):
                raise KeyboardInterrupt
            write(path, data)

        store.backend.write = dying
        with pytest.raises(KeyboardInterrupt):
            store.publish("m", bundle(b"two"), key="job")
        store.backend.write = write
        return store.versions("m"), store.live("m")

    assert die_before("manifest.json") == ([1], 1)
    with pytest.raises(UnknownModel):
        store.resolve("m@2")
    assert store.publish("m", bundle(b"three"), promote=False) == 3
    assert die_before("live") == ([1, 2, 3], 1)
    assert store.publish("m", bundle(b"two"), key="job") == 2
    assert store.read(*store.resolve("m")) == bundle(b"two")


def test_checking_that_a_store_is_writable_leaves_nothing(root):
    store = Store(f"{root}/new/models")
    store.check_writable()
    assert Store(root).backend.stamps("") == {}  # not `list`: some S3 servers keep empty folders
    store.publish("m", bundle())
    folders = ("", "m", ".claims", ".claims/m")
    before = [store.backend.list(folder) for folder in folders]
    store.check_writable()
    store.check_writable("m")
    assert [store.backend.list(folder) for folder in folders] == before


@pytest.mark.parametrize("below", ["file", "file/models", "."])
def test_a_store_in_the_way_of_a_file_is_not_writable(tmp_path, below):
    for name in ("file", ".claims"):
        (tmp_path / name).touch()
    with pytest.raises(SetupError, match=f"the store {tmp_path / below}: .* is not a folder"):
        Store(tmp_path / below).check_writable()


def test_a_store_with_no_room_is_not_writable(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(SetupError, match=f"the store {tmp_path}: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            Store(tmp_path).check_writable()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_store_is_not_writable(tmp_path):
    Store(tmp_path).publish("m", bundle())
    (tmp_path / "m").chmod(0o555)
    Store(tmp_path).check_writable("other")
    with pytest.raises(SetupError, match=f"the store {tmp_path}: Permission denied"):
        Store(tmp_path).check_writable("m")


def test_rolling_back_follows_what_was_live_and_no_number_is_used_twice(store):
    for promote in (True, False, True):
        store.publish("m", bundle(), promote=promote)
    assert [store.roll_back("m"), store.roll_back("m")] == [2, 1]
    with pytest.raises(BadInput, match="no other version"):
        store.roll_back("m")
    store.promote("m", 3)
    with pytest.raises(BadInput, match="is live"):
        store.remove("m", 3)
    for version in (4, 1, 2, 3):
        store.remove("m", version)
    assert store.names() == []
    assert store.publish("m", bundle()) == 5


@pytest.mark.parametrize("reference", ["nope", "../m", "m/1", "", "m@2", "m@", "m@01", "m@.."])
def test_an_unknown_model_lists_the_known(store, reference):
    with pytest.raises(UnknownModel, match=r"(are: m|has: m@1)$"):
        store.resolve(reference)


@pytest.mark.parametrize("name", ["../up", "a/b", ".hidden", "a@1", "a..b", "", "a\n"])
def test_a_bad_name_is_refused(store, name):
    with pytest.raises(BadInput, match="not a model name"):
        store.publish(name, bundle())


def edited(**changes):
    return json.dumps(bundle().manifest.model_dump() | changes)


@pytest.mark.parametrize(
    "file, text, message",
    [
        ("1/a.bin", "altered", "a.bin fails its checksum"),
        ("1/a.bin", None, "a.bin: no such file"),
        ("1/manifest.json", None, "manifest.json: no such file"),
        ("1/manifest.json", "{", "damaged manifest"),
        ("1/manifest.json", edited(files={"../live": "0"}), "damaged manifest"),
        ("1/manifest.json", json.dumps({"format": FORMAT + 1}), "upgrade Recurra"),
        ("live", "7", "m@7 is damaged"),
        ("live", "seven", "has 'seven' for its live version"),
    ],
)
def test_damage_is_named(store, file, text, message):
    store.publish("m", bundle(), promote=False)
    path = f"m/{file}"
    store.backend.remove(path) if text is None else store.backend.write(path, text.encode())
    with pytest.raises(DamagedModel, match=message):
        store.read(*store.resolve("m"))
    assert [info.name for info in list_models(store)] == ["m"]
