"""`recurra import`."""

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from recurra.cli import options
from recurra.core.errors import BadInput

if TYPE_CHECKING:
    from recurra.runtime.session import Array

_T = TypeVar("_T")
_MAX_SAMPLE_BYTES = 2**28


def _repeated(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{text} Repeatable.")


def command(
    file: Annotated[str, typer.Argument(metavar="MODEL.onnx")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The name to publish under.")],
    state: Annotated[
        list[str] | None,
        _repeated(
            "--state",
            "INPUT=OUTPUT|auto|none",
            "Feed this output back to this input; auto finds the state in the graph.",
        ),
    ] = None,
    constants: Annotated[
        list[str] | None, _repeated("--constant", "INPUT=JSON", "Fix this input.")
    ] = None,
    context: Annotated[
        list[str] | None,
        _repeated("--context", "INPUT=N", "Put the last N values before each chunk."),
    ] = None,
    shapes: Annotated[
        list[str] | None, _repeated("--shape", "INPUT=N,M", "One stream's shape; -1 is free.")
    ] = None,
    batch_axes: Annotated[
        list[str] | None, _repeated("--batch-axis", "NAME=N|none", "Found by trial otherwise.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take the state from Triton's config.pbtxt.")
    ] = None,
    sample: Annotated[
        str | None, typer.Option(metavar="FILE.npz", help="A real stream's chunks, to try int8 on.")
    ] = None,
    int8_max_error: Annotated[
        float, typer.Option(min=0, help="The largest error that int8 may make on the sample.")
    ] = 0.01,
    promote: Annotated[bool, typer.Option(help="Make the new version the live one.")] = True,
    store: options.Models = options.DEFAULT_STORE,
) -> None:
    """Check an ONNX model that was made elsewhere, and publish it as tensors in and out."""
    from recurra.export.outside import importing, reading
    from recurra.kinds.signature import Hints
    from recurra.store.store import Store, check_name
    from recurra.wire.triton_config import read_hints

    check_name(name)
    hints = read_hints(config) if config else Hints()
    hints.constants |= _pairs("--constant", constants, json.loads)
    hints.context |= _pairs("--context", context, _positive)
    hints.shapes |= _pairs("--shape", shapes, _shape)
    hints.batch_axes |= _pairs(
        "--batch-axis", batch_axes, lambda n: None if n == "none" else int(n)
    )
    model = reading.read_model(file)
    if state == ["auto"]:
        hints.state, hints.auto_state = None, True
    elif state:
        hints.state = {} if state == ["none"] else _pairs("--state", state, str)
    arrays = _arrays(sample) if sample else None
    bundle = importing.import_model(model, hints, _say, arrays, int8_max_error)
    print(f"{name}@{Store(store).publish(name, bundle, promote=promote)}")


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def _pairs(flag: str, given: list[str] | None, parse: Callable[[str], _T]) -> dict[str, _T]:
    found = {}
    for text in given or ():
        try:
            key, value = text.rsplit("=", 1)
            found[key] = parse(value)
        except ValueError:
            raise BadInput(f"{flag} cannot take {text!r}; see recurra import --help") from None
    return found


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    sizes = [size.strip() for size in text.strip("[]").split(",") if size.strip()]
    return tuple(-1 if size == "-1" else _positive(size) for size in sizes)


def _arrays(source: str) -> dict[str, "Array"]:
    import io
    import zipfile

    import numpy as np

    from recurra.io.files import read_bytes

    try:
        return dict(np.load(io.BytesIO(read_bytes(source, _MAX_SAMPLE_BYTES))).items())
    except (ValueError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise BadInput(f"{source} is not an .npz file of arrays of numbers") from error
