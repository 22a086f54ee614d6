"""Rules for the layout of the tests and benchmarks."""

import ast

from fixtures.environment import ROOT

TESTS = sorted((ROOT / "tests").rglob("*.py"))


def imported_packages(path):
    """Yield the top-level name of each import in the file, or "." for a relative one."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." if node.level else node.module.partition(".")[0]


def test_no_test_module_imports_another():
    modules = [path for path in TESTS if path.parent.name != "fixtures"]
    names = {".", "tests"} | {name for path in modules for name in (path.stem, path.parent.name)}
    names -= {"io"}  # the standard library's module is always found first
    assert [
        (path, name) for path in TESTS for name in imported_packages(path) if name in names
    ] == []


def test_every_module_says_what_it_is_for():
    paths = [*TESTS, *(ROOT / "benchmarks").rglob("*.py")]
    assert [
        path for path in paths if not ast.get_docstring(ast.parse(path.read_text("utf-8")))
    ] == []
