"""The generated reference pages are current, and cover every public name and option."""

import runpy
import subprocess
import sys

import pytest

import recurra.client
from fixtures.environment import ROOT


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "docs/generate.py"))


def test_the_reference_pages_are_current(generator):
    for path, text in generator["pages"]().items():
        assert path.read_text("utf-8") == text, f"{path.name} is stale; run `make docs`"


def test_every_public_name_has_a_docstring_and_every_option_has_help(generator):
    heading, lacking = "", []
    for line in "".join(generator["pages"]().values()).splitlines():
        heading = line if line.startswith("##") else heading
        if generator["UNDOCUMENTED"] in line:
            lacking.append((heading, line))
    assert lacking == []


def test_the_api_page_has_every_name_and_method_of_the_client(generator):
    page = generator["pages"]()[ROOT / "docs/api.md"]
    names = set(recurra.client.__all__) - {"errors"}
    for owner in "Client", "AsyncClient", "Stream", "AsyncStream", "Trainer":
        members = dir(getattr(recurra.client, owner))
        names |= {f"{owner}.{member}" for member in members if not member.startswith("_")}
    assert [name for name in names if f"# {name}\n" not in page] == []


def test_help_imports_no_heavy_library():
    heavy = {"numpy", "grpc", "torch", "onnx", "onnxruntime", "aiohttp"}
    code = f"import sys, recurra.cli.main; print(*{heavy} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == []
