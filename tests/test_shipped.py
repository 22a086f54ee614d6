"""What the repository ships keeps working: stored formats, starters and the docs' examples."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

from fixtures.audio import audio_file, tone_audio
from fixtures.environment import ROOT
from fixtures.images import image_bytes, picture
from fixtures.onnx_models import total_chunk
from fixtures.processes import Server, recurra
from fixtures.results import finals
from recurra import tasks
from recurra.catalog.local import Local
from recurra.cli.main import app
from recurra.kinds.audio import Audio
from recurra.kinds.image import Image
from recurra.store.manifest import FORMAT

STARTERS = ROOT / "models"
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), STARTERS / "README.md"]


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_models_of_every_format_still_give_their_output(number):
    folder = ROOT / "tests/formats" / str(number)
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    local = Local(folder, int8=False)
    assert {info.name for info in local.models()} == {*expected["models"], *expected["others"]}
    for name, (given, text, numbers) in expected["others"].items():
        given = {"values": np.array(given)} if isinstance(given, list) else given
        result = local.predict(
            name, Image(image_bytes(picture(given))) if name == "caption" else given
        )
        got = result.arrays()["forecast"].ravel().tolist() if result.tensors else [result.score]
        assert (result.label or result.text, got) == (text, pytest.approx(numbers, abs=1e-3))
    for name, rows in expected["models"].items():
        if name.startswith("transcribe"):
            heard = local.predict(name, Audio(audio_file(tone_audio(expected["song"])))).utterances
            assert [[one.text, one.confidence] for one in heard] == [
                [text, pytest.approx(p, 1e-2)] for text, p in rows
            ]
            continue
        if name == "imported":
            answers = finals(local.stream(name, [total_chunk(1, 2), total_chunk(3, row=1)]))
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
    pages = "".join(page.read_text("utf-8") for page in PAGES)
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


def shell_lines():
    blocks = (
        block
        for page in PAGES
        for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    )
    return [
        line
        for block in blocks
        for line in block.replace("\\\n", " ").splitlines()
        if re.search(r"(^|\| )recurra ", line)
    ]


def test_every_command_in_the_docs_has_its_options():
    lines = shell_lines()
    assert len(lines) > 40
    for line in lines:
        words = shlex.split(line.rpartition("recurra ")[2].partition(" | ")[0], comments=True)
        command = typer.main.get_command(app).commands[words[0]]
        command = getattr(command, "commands", {}).get("".join(words[1:2]), command)
        known = {name for one in command.params for name in (*one.opts, *one.secondary_opts)}
        assert {w.strip("[]") for w in words if re.match(r"\[?--\w", w)} <= known, line


def test_the_docs_commands_that_need_only_the_starters_run():
    lines = [
        line
        for line in shell_lines()
        if re.match(
            r'(echo .*\| )?recurra (predict|stream) en-[\w-]+( examples/\S+)?( --(?!server)\S+( [\w"]\S*)?)* *(#.*)?$',
            line,
        )
    ]
    lines = [line for line in lines if line.startswith("echo") or "examples/" in line]
    assert len(lines) >= 4
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for line in dict.fromkeys(lines):
        done = subprocess.run(
            line, shell=True, cwd=ROOT, capture_output=True, env=os.environ | {"PATH": path}
        )
        assert (done.returncode, bool(done.stdout), done.stderr) == (0, True, b""), line


def test_every_link_in_the_docs_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = (
                re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            )
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, (page.name, file, anchor)


@pytest.mark.parametrize("via", ["multiplex", "calls", "predict"])
def test_bench_takes_trees_images_and_rows(tmp_path, via):
    files = {
        "tree": b"(S a b)\n",
        "caption": image_bytes(picture("red")),
        "forecast": b"a,b,u\n1,2,3\n",
    }
    with Server(ROOT / "tests/formats/1") as server:
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
            options = (
                "--server",
                server.address,
                "--via",
                via,
                "--streams",
                2,
                "--seconds",
                0.1,
                "--json",
            )
            assert json.loads(recurra("bench", name, tmp_path / name, *options).stdout)["items"] > 0
