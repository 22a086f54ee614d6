"""The examples for other languages, against the starters."""

import os
import re
import subprocess

import pytest

from fixtures.environment import ROOT
from fixtures.processes import Server


@pytest.fixture(scope="module")
def server():
    with Server(ROOT / "models", http=True) as server:
        yield server


def test_the_grpcurl_commands_in_the_docs(server):
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    commands = re.findall(r"^grpcurl (?:.*\\\n)*.*", pages, re.MULTILINE)
    environment = os.environ | {"PATH": f"{ROOT / 'build/grpcurl/bin'}:{os.environ['PATH']}"}
    assert len(commands) >= 2
    for command in commands:
        command = command.replace("127.0.0.1:50051", server.address)
        printed = subprocess.check_output(command, shell=True, env=environment, text=True)
        assert re.findall(r'"label": "(\w+)"', printed) == ["NOUN", "VERB", "NOUN", "PUNCT"], (
            command
        )


def test_the_node_examples(server):
    for script, address in ("tag.js", server.address), ("stream.js", server.http_url):
        command = ["node", "--experimental-websocket", ROOT / "examples/node" / script, address]
        printed = subprocess.check_output(command, input="Dogs love old shoes.", text=True)
        assert printed == "Dogs NOUN\nlove VERB\nold ADJ\nshoes NOUN\n. PUNCT\n"
