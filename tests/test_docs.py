"""The docs' examples run, their commands and recipe keys exist, and their links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import typer

from fixtures.environment import ROOT
from fixtures.processes import Server
from recurra import tasks
from recurra.cli.main import app

STARTERS = ROOT / "models"
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), STARTERS / "README.md"]


def python_examples(*pages):
    text = "".join(page.read_text("utf-8") for page in pages)
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def test_the_python_examples_of_these_docs_and_of_the_released_docs_run():
    current = python_examples(*PAGES)
    released = python_examples(ROOT / "tests/formats/released-examples.md")
    assert len(current) >= 4 and len(released) == 7
    with Server(STARTERS) as server:
        for example in dict.fromkeys(current + released):  # one that is in both runs once
            command = [sys.executable, "-c", example.replace("127.0.0.1:50051", server.address)]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            assert (done.returncode, done.stderr) == (0, ""), example
            assert re.search("NOUN|我|four one two", done.stdout), example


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
        key for key in tasks.get(task).recipe_class.model_fields if f"`{key}`" not in pages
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
    run = partial(
        subprocess.run, shell=True, cwd=ROOT, capture_output=True, env=os.environ | {"PATH": path}
    )
    with ThreadPoolExecutor(3) as pool:  # some stream audio at the pace of speech
        results = list(pool.map(run, dict.fromkeys(lines)))
    for done in results:
        assert (done.returncode, bool(done.stdout), done.stderr) == (0, True, b""), done.args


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
