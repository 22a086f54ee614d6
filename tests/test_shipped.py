"""What the repository ships keeps working: stored formats, starters and the docs' examples."""

import json
import re
import subprocess
import sys

import pytest

from recurra.catalog.local import Local
from recurra.store.manifest import FORMAT
from recurra.tasks.tag.recipe import TagRecipe
from support import ROOT, Server

STARTERS = ROOT / "models"


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_models_of_every_format_still_give_their_output(number):
    folder = ROOT / "tests/formats" / str(number)
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    local = Local(folder, int8=False)
    assert [info.name for info in local.models()] == list(expected["models"])
    for name, rows in expected["models"].items():
        tokens = local.predict(name, expected["text"]).tokens
        assert [[token.text, token.label] for token in tokens] == [row[:2] for row in rows]
        assert [token.score for token in tokens] == pytest.approx(
            [row[2] for row in rows], abs=1e-4
        )


@pytest.mark.parametrize("name", ["en-pos", "en-pos-live"])
def test_the_starters_tag_english_and_carry_their_credit(name):
    local = Local(STARTERS)
    tokens = local.predict(name, "She didn't book the book. The glorbs flimbered quietly.").tokens
    assert " ".join(token.label for token in tokens) == (
        "PRON AUX PART VERB DET NOUN PUNCT DET NOUN VERB ADV PUNCT"
    )
    info = local.model(name)
    assert ("UD English EWT" in info.credit, info.license) == (True, "CC-BY-SA-4.0")


def test_the_starters_are_small():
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
            assert (done.returncode, done.stderr, "NOUN" in done.stdout) == (0, "", True), example


def test_every_recipe_key_is_documented():
    pages = "".join(
        (ROOT / "docs" / page).read_text("utf-8") for page in ("training.md", "tagging.md")
    )
    assert [key for key in TagRecipe.model_fields if f"`{key}`" not in pages] == []
