"""A version whose folder is removed, and copied again with other weights."""

import gc
import shutil
import weakref

import pytest

from fixtures.environment import ROOT
from fixtures.processes import Server, eventually
from fixtures.results import finals
from fixtures.text import TEXT
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS, Local
from recurra.client import Client, errors
from recurra.runtime.device import Device
from recurra.store.store import Store

MODELS = ROOT / "tests/formats/1"
OLD, NEW = "tag-step", "tag-whole"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODELS / OLD, tmp_path / "m")


@pytest.fixture(scope="module")
def tokens():
    found = {name: Local(MODELS).predict(name, TEXT).tokens for name in (OLD, NEW)}
    assert found[OLD] != found[NEW]
    return found


def replace(folder):
    shutil.rmtree(folder)
    shutil.copytree(MODELS / NEW, folder)


def test_a_server_gives_new_calls_the_new_weights_and_a_stream_keeps_its_own(folder, tokens):
    with Server(folder.parent, "--poll-s", 0.05) as server, Client(server.address) as client:
        stream = client.open("m@1")
        stream.send(TEXT[:20])
        shutil.copytree(MODELS / NEW, folder, dirs_exist_ok=True)
        eventually(lambda: client.predict("m", TEXT).tokens == tokens[NEW])
        assert client.predict("m@1", TEXT).tokens == tokens[NEW]
        stream.send(TEXT[20:])
        stream.close()
        assert finals(stream) == tokens[OLD]


@pytest.mark.parametrize("reference", ["m", "m@1"])
def test_local_does_the_same_and_frees_the_old_model(folder, tokens, reference):
    local = Local(folder.parent)
    old = weakref.ref(local._catalog.get(reference).pipeline)
    stream = local.stream(reference, [TEXT[:20], TEXT[20:]])
    first = next(stream)
    replace(folder)
    assert local.predict(reference, TEXT).tokens == tokens[NEW]
    assert finals([first, *stream]) == tokens[OLD]
    gc.collect()
    assert old() is None
    shutil.rmtree(folder)
    with pytest.raises(errors.UnknownModel):
        local.predict(reference, TEXT)


def test_a_version_that_is_not_live_is_replaced_and_removed_too(folder):
    shutil.copytree(folder / "1", folder / "2")
    catalog = Catalog(Store(folder.parent), Device(), LIMITS, serving=True)
    old = weakref.ref(catalog.get("m@2").pipeline)
    shutil.copytree(MODELS / NEW / "1", folder / "2", dirs_exist_ok=True)
    catalog.refresh(60)
    assert catalog.loaded("m@2").digest == Store(MODELS).read(NEW, 1).digest
    assert sorted(model.info.reference for model in catalog.models()) == ["m@1", "m@2"]
    shutil.rmtree(folder / "2")
    catalog.refresh(60)
    assert catalog.loaded("m@2") is None
    assert catalog.refresh(0)
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("serving", [True, False])
@pytest.mark.parametrize("backwards", [False, True])
def test_the_old_weights_are_served_until_the_copy_is_whole(folder, serving, backwards):
    catalog = Catalog(Store(folder.parent), Device(), LIMITS, serving=serving)

    def digests():
        if serving:
            catalog.refresh(0)
        return {catalog.get(reference).digest for reference in ("m", "m@1")}

    old, new = digests(), {Store(MODELS).read(NEW, 1).digest}
    shutil.rmtree(folder)
    files = sorted((MODELS / NEW).glob("1/*"), reverse=backwards)
    files.insert(1 if backwards else len(files), MODELS / NEW / "live")
    seen = []
    for file in files:
        copy, data = folder / file.relative_to(MODELS / NEW), file.read_bytes()
        copy.parent.mkdir(parents=True, exist_ok=True)
        for part in (data[: len(data) // 2], data):
            copy.write_bytes(part)
            seen.append(digests())
    whole = 1 if backwards else 3  # the steps from the version's last byte on
    assert seen == [old] * (len(seen) - whole) + [new] * whole


def test_a_name_with_no_live_version_is_not_served_for_ever(folder):
    now = [0.0]
    catalog = Catalog(Store(folder.parent), Device(), LIMITS, serving=True, clock=lambda: now[0])
    catalog.get("m")
    (folder / "live").unlink()
    for now[0], served in [(0, True), (599, True), (601, False)]:
        catalog.refresh(0)
        assert bool(catalog.loaded("m")) == served
