"""Writes the reference pages `cli.md` and `api.md` from the source. `make docs` runs it.

The command line is read from the Typer app. The Python API is read from syntax trees, so that
signatures appear as they are written and torch is not imported.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import typer

from recurra.cli.main import app

DOCS = Path(__file__).parent
PUBLIC_MODULES = [
    "recurra.client",
    "recurra.client.errors",
    "recurra.catalog.local",
    "recurra.core.recording",
    "recurra.export.modules",
]
UNDOCUMENTED = "**Undocumented.**"
"""Stands in for a missing docstring or help text. A test fails if a page holds it."""
_NOTICE = "<!-- Generated from the source by `make docs`. Edit the source, not this page. -->"
_WIDTH = 100

Function = ast.FunctionDef | ast.AsyncFunctionDef


def pages() -> dict[Path, str]:
    """Return the text that each generated page should have."""
    blocks = {"cli.md": _cli_page(), "api.md": _api_page()}
    return {DOCS / name: "\n\n".join([_NOTICE, *page]) + "\n" for name, page in blocks.items()}


def _cli_page() -> Iterator[str]:
    root: Any = typer.main.get_command(app)
    yield "# The command line"
    yield f"{root.help} Every command takes `--help`."
    commands = list(_commands("recurra", root))
    yield _table(
        ["Command", "What it does"],
        [
            [f"[`{path}`](#{path.replace(' ', '-')})", _help(command).partition("\n\n")[0]]
            for path, command in commands
        ],
    )
    for path, command in commands:
        context = command.context_class(command)
        yield f"## {path}"
        usage = " ".join(piece.strip("{}") for piece in command.collect_usage_pieces(context))
        yield f"```text\n{path} {usage}\n```"
        yield _help(command)
        if rows := [_parameter_row(parameter, context) for parameter in command.params]:
            yield _table(["Argument or option", "Meaning", "Default"], rows)


def _commands(path: str, group: Any) -> Iterator[tuple[str, Any]]:
    """Yield every command beneath a group, with the words that run it."""
    for name, command in getattr(group, "commands", {}).items():
        yield f"{path} {name}", command
        yield from _commands(f"{path} {name}", command)


def _help(command: Any) -> str:
    return inspect.cleandoc(command.help or UNDOCUMENTED)


def _parameter_row(parameter: Any, context: Any) -> list[str]:
    """Describe one argument or option: how it is written, its help, and its default."""
    spelling = parameter.get_help_record(context)[0]
    if parameter.param_type_name == "argument":
        spelling = parameter.metavar or spelling
    spelling = re.sub(r"<float.*>", "X", re.sub(r"<int.*>", "N", spelling))
    meaning, default = parameter.help or UNDOCUMENTED, parameter.default
    if parameter.envvar:
        meaning += f" `{parameter.envvar}` sets it too."
    if parameter.required:
        shown = "required"
    elif parameter.secondary_opts:
        shown = f"`{(parameter.opts if default else parameter.secondary_opts)[0]}`"
    elif default is None or default is False or not parameter.show_default:
        shown = ""
    else:
        shown = f"`{default}`"
    return [f"`{spelling}`", meaning, shown]


def _table(heading: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        escaped = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(escaped)} |"

    return "\n".join(map(line, [heading, ["---"] * len(heading), *rows]))


class Module(NamedTuple):
    """A parsed source file."""

    tree: ast.Module
    lines: list[str]


@cache
def _parse(module: str) -> Module | None:
    """Parse a module of the package, or return None if there is no such module."""
    for root in "services", "export":
        path = DOCS.parent / root / module.replace(".", "/")
        for file in path.with_suffix(".py"), path / "__init__.py":
            if file.is_file():
                source = file.read_text("utf-8")
                return Module(ast.parse(source), source.splitlines())
    return None


def _api_page() -> Iterator[str]:
    yield "# The Python API"
    yield "Only these modules are public. For examples, see [the Python client](client.md)."
    yield "\n".join(f"- [`{name}`](#{name.replace('.', '')})" for name in PUBLIC_MODULES)
    described: dict[ast.stmt, str] = {}
    for name in PUBLIC_MODULES:
        module = _parse(name)
        assert module, name
        yield f"## {name}"
        yield ast.get_docstring(module.tree) or UNDOCUMENTED
        for public in _public_names(module):
            if f"{name}.{public}" in PUBLIC_MODULES:  # it has a section of its own
                continue
            home, node = _definition(module, public)
            yield f"### {public}"
            if (first := described.setdefault(node, name)) != name:
                yield f"The same as `{first}.{public}`."
            else:
                yield from _describe(home, node, home.tree.body)


def _defined_name(node: ast.stmt) -> str:
    """Return the name that a statement defines, or "" if it defines none."""
    match node:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return name
    return ""


def _public(body: list[ast.stmt]) -> list[ast.stmt]:
    return [node for node in body if re.match(r"[^_]", _defined_name(node))]


def _public_names(module: Module) -> list[str]:
    """Return a module's `__all__`, or else the names that it defines with no leading underscore."""
    for node in module.tree.body:
        if isinstance(node, ast.Assign) and _defined_name(node) == "__all__":
            return list(ast.literal_eval(node.value))
    return [_defined_name(node) for node in _public(module.tree.body)]


def _definition(module: Module, name: str) -> tuple[Module, ast.stmt]:
    """Follow imports to the statement that defines `name`."""
    for node in module.tree.body:
        if _defined_name(node) == name:
            return module, node
        imported = isinstance(node, ast.ImportFrom) and any(one.name == name for one in node.names)
        if imported and (source := _parse(node.module)):
            return _definition(source, name)
    raise LookupError(f"{name} is public, but is not defined in the package")


def _describe(module: Module, node: ast.stmt, siblings: list[ast.stmt]) -> Iterator[str]:
    """Yield the signature and docstring of a constant, a function, or a class and its methods."""
    if isinstance(node, Function):
        yield _code(_signature(node))
    elif isinstance(node, ast.ClassDef):
        yield _code(_class_outline(module, node))
    else:
        yield _code(_source(module, node))
        yield _attribute_docstring(node, siblings) or UNDOCUMENTED
        return
    yield ast.get_docstring(node) or UNDOCUMENTED
    for member in _public(_members(module, node)) if isinstance(node, ast.ClassDef) else ():
        if isinstance(member, Function):
            yield f"#### {node.name}.{member.name}"
            yield from _describe(module, member, node.body)


def _hidden_base(base: ast.expr) -> str:
    """Return the name of a base class that only shares code, such as `BaseClient`, if it is one."""
    match = re.match(r"Base(Client|Stream)\b", ast.unparse(base))
    return match[0] if match else ""


def _members(module: Module, node: ast.ClassDef) -> list[ast.stmt]:
    """Return the statements of a class, after those that it inherits from a hidden base."""
    bases = [_definition(module, name)[1] for name in map(_hidden_base, node.bases) if name]
    return [member for owner in [*bases, node] for member in owner.body]


def _class_outline(module: Module, node: ast.ClassDef) -> str:
    """Write a class's heading, its fields with their comments, and its constructor."""
    body = []
    for member in _public(node.body):
        if not isinstance(member, Function):
            body.append(_source(module, member))
            if docstring := _attribute_docstring(member, node.body):
                body.append(f'"""{docstring}"""')
    for member in _members(module, node):
        if isinstance(member, Function) and member.name == "__init__":
            body.append(_signature(member))
    bases = ", ".join(ast.unparse(base) for base in node.bases if not _hidden_base(base))
    heading = f"class {node.name}({bases})" if bases else f"class {node.name}"
    return f"{heading}:\n" + textwrap.indent("\n".join(body), "    ") if body else heading


def _signature(node: Function) -> str:
    """Write a function's decorators and signature, with a parameter a line if it is long."""
    decorators = "".join(f"@{ast.unparse(one)}\n" for one in node.decorator_list)
    start = f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}def {node.name}("
    end = f") -> {ast.unparse(node.returns)}" if node.returns else ")"
    parameters = re.sub(r"(?<=[\w\]])=", " = ", ast.unparse(node.args))
    if len(start + parameters + end) > _WIDTH:
        parameters = "\n    " + re.sub(r", (?=\*|\w+:)", ",\n    ", parameters) + ",\n"
    return decorators + start + parameters + end


def _source(module: Module, node: ast.stmt) -> str:
    """Return a statement's lines, with the comment lines just above it."""
    first = node.lineno - 1
    while module.lines[first - 1].lstrip().startswith("#"):
        first -= 1
    return textwrap.dedent("\n".join(module.lines[first : node.end_lineno]))


def _attribute_docstring(node: ast.stmt, siblings: list[ast.stmt]) -> str:
    """Return the string literal that follows an assignment, or "" if none does."""
    match siblings[siblings.index(node) + 1 :]:
        case [ast.Expr(ast.Constant(str(text))), *_]:
            return inspect.cleandoc(text)
    return ""


def _code(text: str) -> str:
    return f"```py\n{text}\n```"  # not `python`, which marks the examples that the tests run


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
