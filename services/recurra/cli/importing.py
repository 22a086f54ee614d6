"""`recurra import`: publishes an ONNX model, or a sherpa-onnx recogniser, from elsewhere."""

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
    file: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="An ONNX file; or a sherpa-onnx recogniser's folder, archive or hf://OWNER/REPO.",
        ),
    ],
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
    context_axes: Annotated[
        list[str] | None,
        repeatable("--context-axis", "INPUT=N", "The axis of --context, if it is not the last."),
    ] = None,
    initial_state: Annotated[
        list[str] | None,
        repeatable(
            "--initial-state", "INPUT=JSON|FILE.npz", "Start this state from a value, not zeros."
        ),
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
    variant: Annotated[
        str | None, option("TEXT", "Of several recognisers, take the one with this in its name.")
    ] = None,
    sample: Annotated[
        list[str] | None,
        repeatable(
            "--sample",
            "FILE",
            "What to check int8 on: a real stream's chunks in .npz, or a recogniser's audio.",
        ),
    ] = None,
    int8_max_error: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="The largest error that int8 may make on the sample: by default 0.01, or 0.02 of "
            "a recogniser's tokens.",
        ),
    ] = None,
    promote: options.Promote = True,
    store: options.Models = options.DEFAULT_STORE,
) -> None:
    """Check a model that was made elsewhere, and publish it as a recogniser or as tensors."""
    from recurra.export.outside import importing, reading
    from recurra.export.sherpa import importing as sherpa
    from recurra.export.sherpa.sources import listed
    from recurra.kinds.signature import Hints
    from recurra.store.store import Store, check_name
    from recurra.wire.triton_config import read_hints

    check_name(name)
    hints = read_hints(config) if config else Hints()
    hints.constants |= _pairs("--constant", constants, json.loads)
    hints.context |= _pairs("--context", context, _positive)
    hints.context_axes |= _pairs("--context-axis", context_axes, int)
    for given in initial_state or ():
        from_file = given.endswith(".npz")
        hints.initial_state |= (
            _arrays(given) if from_file else _pairs("--initial-state", [given], json.loads)
        )
    hints.shapes |= _pairs("--shape", shapes, _shape)
    hints.batch_axes |= _pairs(
        "--batch-axis", batch_axes, lambda n: None if n == "none" else int(n)
    )
    if state == ["auto"]:
        hints.state, hints.auto_state = None, True
    elif state:
        hints.state = {} if state == ["none"] else _pairs("--state", state, str)
    report = partial(print, file=sys.stderr)
    with listed(file) as found:
        if isinstance(found, str):
            if variant or len(sample or ()) > 1:
                raise BadInput("an ONNX file takes no --variant, and only one --sample")
            model, arrays = reading.read_model(found), _arrays(sample[0]) if sample else None
            limit = importing.INT8_MAX_ERROR if int8_max_error is None else int8_max_error
            bundle = importing.import_model(model, hints, report, arrays, limit)
        elif hints != Hints():
            raise BadInput(
                "a recogniser's folder says what its state and shapes are. To serve one of its "
                "graphs as tensors with these options, name that .onnx file"
            )
        else:
            limit = sherpa.INT8_MAX_ERROR if int8_max_error is None else int8_max_error
            bundle = sherpa.import_recogniser(found, report, variant or "", sample or (), limit)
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
