"""Importing a sherpa-onnx recogniser: where its files may be, which are taken, and what is refused."""

import io
import json
import shutil
import tarfile
import zipfile

import pytest

from benchmarks.data.varied_speech import pcm, varied_speech
from fixtures.audio import audio_file
from fixtures.note_recogniser import (
    DECODER,
    ENCODER,
    JOINER,
    RATE,
    import_folder,
    notes,
    write_encoder,
    write_note_recogniser,
)
from fixtures.processes import recurra
from fixtures.web import serving
from recurra.catalog.local import Local
from recurra.client import Audio, AudioFormat
from recurra.core.errors import BadInput
from recurra.export.sherpa import layout, sources
from recurra.store.store import Store


@pytest.fixture
def folder(tmp_path):
    return write_note_recogniser(tmp_path / "model")


@pytest.fixture
def models(tmp_path):
    return tmp_path / "store"


def assert_it_hears(models):
    assert Local(models).predict("notes", Audio(audio_file(notes("do re"), RATE))).text == "DO RE"


def test_the_command_needs_only_a_name_and_says_what_it_read_and_assumed(folder, models):
    done = recurra("import", folder, "--name", "notes", "--models", models)
    assert done.stdout == "notes@1\n"
    for part in ENCODER, "streaming LSTM transducer with 9 tokens", "assumed", "serving float: ":
        assert part in done.stderr
    assert_it_hears(models)
    done = recurra("import", folder, "--name", "x", "--state", "auto", "--models", models, check=False)  # fmt: skip
    assert done.returncode and "name that .onnx file" in done.stderr


@pytest.mark.parametrize("kind", ["bztar", "gztar", "zip"])
def test_an_archive_imports_from_a_path_or_a_url(folder, models, tmp_path, kind):
    archive = tmp_path / shutil.make_archive(tmp_path / "packed", kind, tmp_path, "model")
    import_folder(archive, models)
    with serving() as web:
        web.files[f"/{archive.name}"] = archive.read_bytes()
        import_folder(f"{web.url}/{archive.name}?key=1", models)
    assert Store(models).read("notes", 1).digest == Store(models).read("notes", 2).digest
    assert_it_hears(models)


def test_an_archive_of_one_file_is_that_file(folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "one.zip", "w") as archive:
        archive.write(folder / ENCODER, "a/model.onnx")
    with sources.listed(str(tmp_path / "one.zip")) as found:
        assert found.endswith("a/model.onnx")


def test_files_may_be_links_into_a_cache(folder, models, tmp_path):
    for number, path in enumerate(sorted(folder.rglob("*.*"))):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    import_folder(folder, models)
    assert_it_hears(models)


def test_a_hub_repository_gives_only_the_files_that_are_needed(folder, models, monkeypatch):
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    names = [*files, "pretrained.pt", ENCODER.replace(".onnx", ".int8.onnx")]
    listing = {"sha": "abc", "siblings": [{"rfilename": name} for name in names]}
    with serving() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.files["/api/models/me/notes/revision/main"] = json.dumps(listing).encode()
        hub.files |= {f"/me/notes/resolve/abc/{name}": data for name, data in files.items()}
        import_folder("hf://me/notes", models)
        assert sorted(hub.requests) == sorted(hub.files)
        with pytest.raises(
            BadInput, match=r"cannot list hf://me/notes@v2: .*403.*private or gated"
        ):
            import_folder("hf://me/notes@v2", models)
        with pytest.raises(BadInput, match="not of the form hf://OWNER/REPO"):
            import_folder("hf://notes", models)
    assert_it_hears(models)


def tar_of(path, *members):
    with tarfile.open(path, "w:gz") as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
            else:
                member.type, member.linkname = tarfile.SYMTYPE, str(content)
                tar.addfile(member)
    return str(path)


def test_an_archive_writes_nothing_outside_its_folder(tmp_path, monkeypatch):
    (outside := tmp_path / "outside").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for name in "../outside/x", str(outside / "x"):
        with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
            archive.writestr(name, b"1")
        for source in tar_of(tmp_path / "bad.tgz", (name, b"1")), tmp_path / "bad.zip":
            with pytest.raises(BadInput, match="path outside its own folder"):
                import_folder(source, tmp_path / "store")
    linked = tar_of(
        tmp_path / "link.tgz", ("a", outside), ("a/x", b"1"), ("b", b"2"), ("c", outside)
    )
    with sources.listed(linked) as files:
        assert set(files) == {"a/x", "b"}
    assert not [*outside.iterdir(), *tmp_path.glob("recurra-*")]


@pytest.mark.parametrize("members", [[("a", bytes(600)), ("b", bytes(600))], [("a", b"")] * 4])
def test_an_archive_has_limits(tmp_path, monkeypatch, members):
    monkeypatch.setattr(sources, "MAX_FILES", 3)
    monkeypatch.setattr(sources, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(BadInput, match="unpacks to over 3 files or 1,000 bytes"):
        import_folder(tar_of(tmp_path / "big.tgz", *members), tmp_path / "store")


def test_a_truncated_archive_is_refused(folder, models, tmp_path):
    archive = tmp_path / shutil.make_archive(tmp_path / "packed", "bztar", folder)
    archive.write_bytes(archive.read_bytes()[:-200])
    with pytest.raises(BadInput, match="cannot read"):
        import_folder(archive, models)


@pytest.mark.parametrize(
    "names, wanted, chosen",
    [
        ("encoder.int8 encoder encoder.fp16", "", "encoder"),
        ("encoder.int8 encoder", "int8", "encoder.int8"),
        ("encoder-epoch-9-avg-1 encoder-epoch-12-avg-2.int8", "", "encoder-epoch-12-avg-2.int8"),
        ("encoder-chunk-64-left-256 encoder-chunk-16-left-64 encoder-chunk-16-left-128", "", "encoder-chunk-16-left-128"),
        ("encoder-chunk-64-left-256 encoder-chunk-16-left-64", "chunk-64", "encoder-chunk-64-left-256"),
        ("ctc-epoch-9 encoder-epoch-9 96/encoder-epoch-10", "", "encoder-epoch-9"),
    ],
)  # fmt: skip
def test_one_of_several_variants_is_chosen_by_rule(names, wanted, chosen):
    said = []
    found = layout.choose_encoder([f"{name}.onnx" for name in names.split()], wanted, said.append)
    assert found.path == f"{chosen}.onnx"
    assert bool(said) == ("-" in names and not wanted)


def test_variants_that_no_rule_tells_apart_are_listed():
    paths = ["en/encoder.onnx", "fr/encoder.onnx"]
    with pytest.raises(BadInput, match=r"several models: en/encoder.onnx, fr/.*--variant"):
        layout.choose_encoder(paths, "", print)
    with pytest.raises(BadInput, match="'de/' is in none of: en/"):
        layout.choose_encoder(paths, "de/", print)


@pytest.mark.parametrize(
    "metadata, message",
    [
        ({"model_type": "EncDecHybridRNNTCTCBPEModel"}, "is a NeMo model"),
        ({"model_type": "wenet_ctc"}, "is a WeNet model"),
        ({"model_type": "paraformer"}, "is a Paraformer model"),
        ({"model_type": "whisper-tiny"}, "is a Whisper model"),
        ({"model_type": "conformer"}, "is a conformer model"),
        ({"model_type": "zipformer2", "T": None}, "is a non-streaming Zipformer2 model"),
        ({"model_type": None}, "has no model_type"),
        ({"feature": "whisper"}, "takes whisper features"),
        ({"T": "many"}, "a number for T"),
        ({"T": 13}, "does not run as sherpa-onnx would run it"),
        ({"decode_chunk_len": 6}, "a multiple of 4"),
        ({"decode_chunk_len": 8}, "one output for every 4 frames"),
    ],
)
def test_another_layout_is_named(folder, models, metadata, message):
    write_encoder(folder / ENCODER, **metadata)
    with pytest.raises(BadInput, match=message):
        import_folder(folder, models)


@pytest.mark.parametrize(
    "name, content, message",
    [
        (ENCODER, None, "found no encoder"),
        (ENCODER, b"version https://git-lfs", "is not an ONNX model"),
        (JOINER, None, f"needs its joiner, and there is no {JOINER}"),
        (DECODER, JOINER, "a number for context_size"),
        (JOINER, DECODER, "does not run as sherpa-onnx would run it"),
        ("tokens.txt", None, "no tokens.txt"),
        ("tokens.txt", b"a 0\nb 1\n", "has 9 tokens, and tokens.txt lacks id 2"),
        ("tokens.txt", b"a 0\nb\n", "tokens.txt:2: expected a symbol and its id"),
        ("tokens.txt", b"a 0\nb 0\n", "id 0 is given twice"),
        ("tokens.txt", b"\xff 0\n", "not UTF-8"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, models, name, content, message):
    (folder / name).unlink()
    if content:
        data = content if isinstance(content, bytes) else (folder / content).read_bytes()
        (folder / name).write_bytes(data)
    with pytest.raises(BadInput, match=message):
        import_folder(folder, models)


def test_int8_is_served_only_where_a_check_on_speech_holds(sherpa_folder, models, tmp_path):
    folder = shutil.copytree(sherpa_folder("lstm-tiny"), tmp_path / "model")
    recordings = [str(path) for path in (folder / "test_wavs").rename(tmp_path / "own").iterdir()]
    (tmp_path / "short.wav").write_bytes(audio_file(notes("do")[:800], RATE))
    for options, message, precision in [
        ({}, "serving float: int8 needs a check on speech", "float32"),
        ({"sample": [str(tmp_path / "short.wav")]}, "a check of int8 needs 20", "float32"),
        ({"sample": recordings, "int8_max_error": 0}, "serving float: int8 changes", "float32"),
        ({"sample": recordings, "int8_max_error": 1}, "serving int8: it changes", "int8"),
    ]:
        assert message in import_folder(folder, models, **options)
        assert Local(models, device="cpu").model("notes").precision == precision


@pytest.mark.parametrize("name", ["lstm-tiny", "zipformer-tiny"])
def test_a_folder_of_only_int8_graphs_gives_each_stream_its_own_result(sherpa_folder, models, tmp_path, name):  # fmt: skip
    floats = shutil.ignore_patterns("*1.onnx", "test_wavs")
    said = import_folder(
        shutil.copytree(sherpa_folder(name), tmp_path / "m", ignore=floats), models
    )
    assert "encoder-epoch-99-avg-1.int8.onnx" in said
    waves = [wave * 0.5**n for n, wave in enumerate(varied_speech(5, 2))]
    inputs = [Audio(pcm(wave), AudioFormat(RATE)) for wave in waves]
    for local in Local(models, device="cpu"), Local(models, device="cpu", int8=False):
        alone = [local.predict("notes", one).items for one in inputs]
        assert all(alone)
        assert [result.items for result in local.predict_many("notes", inputs)] == alone
