"""`recurra import`: publishes an ONNX model that was trained elsewhere."""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from recurra.cli import options
from recurra.cli.options import option, repeatable
from recurra.core.errors import BadInput

if TYPE_CHECKING:
    from recurra.runtime.session import Array

_T = TypeVar("_T")
_MAX_SAMPLE_BYTES = 2**28


def command(
    file: Annotated[str, typer.Argument(metavar="MODEL.onnx", help="The ONNX file to import.")],
    name: options.PublishAs,
    state: Annotated[
        list[str] | None,
        repeatable(
            "--state",
            "INPUT=OUTPUT|auto|none",
            "The recurrent state: feed this output back to this input. auto finds it in the graph.",
        ),
    ] = None,
    constants: Annotated[
        list[str] | None,
        repeatable("--constant", "INPUT=JSON", "Give this input a constant value."),
    ] = None,
    context: Annotated[
        list[str] | None,
        repeatable("--context", "INPUT=N", "Prefix each chunk with this input's last N values."),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        repeatable("--shape", "INPUT=N,M", "This input's shape for one stream; -1 is any size."),
    ] = None,
    batch_axes: Annotated[
        list[str] | None,
        repeatable(
            "--batch-axis",
            "NAME=N|none",
            "A tensor's batch axis, which is otherwise found by trial.",
        ),
    ] = None,
    config: Annotated[
        str | None, option("FILE", "Take the state from Triton's config.pbtxt.")
    ] = None,
    sample: Annotated[
        str | None, option("FILE.npz", "A real stream's chunks, to check int8 quantisation on.")
    ] = None,
    int8_max_error: Annotated[
        float, typer.Option(min=0, help="The largest error that int8 may make on the sample.")
    ] = 0.01,
    promote: options.Promote = True,
    store: options.Models = options.DEFAULT_STORE,
) -> None:
    """Check an ONNX model that was made elsewhere, and publish it to be served as tensors."""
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
    bundle = importing.import_model(
        model, hints, partial(print, file=sys.stderr), arrays, int8_max_error
    )
    print(f"{name}@{Store(store).publish(name, bundle, promote=promote)}")


def _pairs(flag: str, given: list[str] | None, parse: Callable[[str], _T]) -> dict[str, _T]:
    """Parse the KEY=VALUE arguments of a repeatable option."""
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
    """Parse sizes separated by commas, where -1 stands for any size."""
    sizes = [size.strip() for size in text.strip("[]").split(",") if size.strip()]
    return tuple(-1 if size == "-1" else _positive(size) for size in sizes)


def _arrays(source: str) -> dict[str, "Array"]:
    """Read the arrays of an .npz file."""
    import io
    import zipfile

    import numpy as np

    from recurra.io.files import read_bytes

    try:
        return dict(np.load(io.BytesIO(read_bytes(source, _MAX_SAMPLE_BYTES))).items())
    except (ValueError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise BadInput(f"{source} is not an .npz file of arrays of numbers") from error
