"""What the repository ships keeps working: stored formats, starters and the docs' examples."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from recurra import tasks
from recurra.catalog.local import Local
from recurra.core.audio import Audio
from recurra.core.image import Image
from recurra.store.manifest import FORMAT
from structures import picture, saved
from support import ROOT, Server, audio_file, chunk, finals, sung

STARTERS = ROOT / "models"


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_models_of_every_format_still_give_their_output(number):
    folder = ROOT / "tests/formats" / str(number)
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    local = Local(folder, int8=False)
    assert {info.name for info in local.models()} == {*expected["models"], *expected["others"]}
    for name, (given, text, numbers) in expected["others"].items():
        given = {"values": np.array(given)} if isinstance(given, list) else given
        result = local.predict(name, Image(saved(picture(given))) if name == "caption" else given)
        got = result.arrays()["forecast"].ravel().tolist() if result.tensors else [result.score]
        assert (result.label or result.text, got) == (text, pytest.approx(numbers, abs=1e-3))
    for name, rows in expected["models"].items():
        if name.startswith("transcribe"):
            heard = local.predict(name, Audio(audio_file(sung(expected["song"])))).utterances
            assert [[one.text, one.confidence] for one in heard] == [
                [text, pytest.approx(p, 1e-2)] for text, p in rows
            ]
            continue
        if name == "imported":
            answers = finals(local.stream(name, [chunk(1, 2), chunk(3, row=1)]))
            assert [one.lists() for one in answers] == rows
            continue
        items = local.predict(name, expected["text"]).items
        assert [[getattr(item, key, "") for key in ("text", "label")] for item in items] == [
            row[:2] for row in rows
        ]
        assert [item.score for item in items] == pytest.approx([row[2] for row in rows], abs=1e-4)


@pytest.mark.parametrize("name", ["en-pos", "en-pos-live"])
def test_the_starters_tag_english_and_carry_their_credit(name):
    local = Local(STARTERS)
    tokens = local.predict(name, "She didn't book the book. The glorbs flimbered quietly.").tokens
    assert " ".join(token.label for token in tokens) == (
        "PRON AUX PART VERB DET NOUN PUNCT DET NOUN VERB ADV PUNCT"
    )
    info = local.model(name)
    assert ("UD English EWT" in info.credit, info.license) == (True, "CC-BY-SA-4.0")


def test_the_starter_translates_and_carries_its_credit():
    local = Local(STARTERS)
    assert (
        local.predict("en-zh", "I like dogs. Where is the station?").text
        == "我喜欢狗。车站在哪里？"
    )
    source = "If it rains tomorrow, I will stay at home and read."
    stretches = [update.text for update in local.stream("en-zh", [source]) if update.text]
    assert len(stretches) > 1
    assert "".join(stretches) == local.predict("en-zh", source).text
    assert "Tatoeba" in local.model("en-zh").credit


def test_the_starter_hears_a_voice_that_it_never_met_and_carries_its_credit():
    local, noise = Local(STARTERS), np.random.default_rng(0).normal(0, 1e-3, 480_000)
    result = local.predict("en-speech", Audio.read(ROOT / "examples/spoken.flac"))
    assert [one.text for one in result.utterances] == [
        "enter four one two nine eight seven",
        "repeat",
        "twenty six fifty three",
        "stop",
    ]
    for quiet in (noise, noise * 0):
        assert local.predict("en-speech", Audio(audio_file(quiet))).text == ""
    assert re.search("AN4.*Free Spoken Digit", local.model("en-speech").credit)


def test_the_starters_are_small():
    assert sum(path.stat().st_size for path in STARTERS.glob("en-speech/*/*")) < 4_000_000
    assert sum(path.stat().st_size for path in STARTERS.glob("en-zh/*/*")) < 12_000_000
    assert sum(path.stat().st_size for path in STARTERS.glob("en-pos*/*/*")) < 6_000_000


def test_the_python_examples_in_the_docs_run():
    pages = "".join(
        page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    examples = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    assert len(examples) >= 4
    with Server(STARTERS) as server:
        for example in examples:
            command = [sys.executable, "-c", example.replace("127.0.0.1:50051", server.address)]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            assert (
                done.returncode,
                done.stderr,
                bool(re.search("NOUN|我|four one two", done.stdout)),
            ) == (
                0,
                "",
                True,
            ), example


@pytest.mark.parametrize(
    "task, page",
    [
        ("tag", "tagging.md"),
        ("translate", "translation.md"),
        ("transcribe", "speech.md"),
        ("classify", "classification.md"),
        ("generate", "generation.md"),
        ("forecast", "forecasting.md"),
        ("tree", "trees.md"),
        ("graph", "graphs.md"),
        ("caption", "captions.md"),
    ],
)
def test_every_recipe_key_is_documented(task, page):
    pages = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("training.md", page))
    assert [
        key for key in tasks.data_side(task).RECIPE.model_fields if f"`{key}`" not in pages
    ] == []
