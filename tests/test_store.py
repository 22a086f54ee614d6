import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from recurra.core.errors import BadInput, DamagedModel, UnknownModel
from recurra.store.folder import Store
from recurra.store.listing import list_models
from recurra.store.manifest import FORMAT, Bundle, Manifest, checksum


def bundle(data=b"weights"):
    return Bundle(Manifest(task="tag", recipe={}, files={"a.bin": checksum(data)}), {"a.bin": data})


@pytest.fixture
def store(tmp_path):
    made = Store(tmp_path)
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
    with pytest.raises(TypeError):
        store.publish("m", Bundle(bundle().manifest, {"a.bin": b"fine", "b.bin": None}))
    assert sorted(path.name for path in (store.root / "m").iterdir()) == ["1", "live"]


@pytest.mark.parametrize("reference", ["nope", "../m", "m/1", "", "m@2", "m@", "m@01", "m@.."])
def test_an_unknown_model_lists_the_known(store, reference):
    with pytest.raises(UnknownModel, match=r"(are: m|has: m@1)$"):
        store.resolve(reference)


@pytest.mark.parametrize("name", ["../up", "a/b", ".hidden", "a@1", "", "a\n"])
def test_a_bad_name_is_refused(store, name):
    with pytest.raises(BadInput, match="not a model name"):
        store.publish(name, bundle())


def edited(**changes):
    return json.dumps(bundle().manifest.model_dump() | changes)


@pytest.mark.parametrize(
    "file, text, message",
    [
        ("1/a.bin", "altered", "a.bin fails its checksum"),
        ("1/a.bin", None, "a.bin: No such file"),
        ("1/manifest.json", None, "manifest.json: No such file"),
        ("1/manifest.json", "{", "damaged manifest"),
        ("1/manifest.json", edited(files={"../live": "0"}), "damaged manifest"),
        ("1/manifest.json", json.dumps({"format": FORMAT + 1}), "upgrade Recurra"),
        ("live", "7", "no live version '7'"),
    ],
)
def test_damage_is_named(store, file, text, message):
    path = store.root / "m" / file
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(DamagedModel, match=message):
        store.read(*store.resolve("m"))
    assert [info.name for info in list_models(store)] == ["m"]
