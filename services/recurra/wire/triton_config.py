"""Reading a Triton `config.pbtxt` for `recurra import`."""

import re
from pathlib import Path

from google.protobuf import text_format

from recurra.core.errors import BadInput
from recurra.io.files import read_bytes, read_lines
from recurra.io.model_folder import file_beside
from recurra.kinds.signature import Hints
from recurra.v1.open_inference_pb2 import ModelConfig

_START, _READY = (
    ModelConfig.Control.CONTROL_SEQUENCE_START,
    ModelConfig.Control.CONTROL_SEQUENCE_READY,
)
_MAX_DATA_FILE_BYTES = 2**28
_LIST_OR_STRING = re.compile(r"""("[^"\n]*"|'[^'\n]*'|#.*)|(?<=\w)\s*\[""")


def read_hints(source: str) -> Hints:
    """Read a configuration's state pairs, control inputs and shapes as hints for the importer."""
    text = "\n".join(line for _, line in read_lines(source))
    # Protobuf skips a list that it does not know only if a colon comes before it.
    text = _LIST_OR_STRING.sub(lambda match: match[1] or ": [", text)
    try:
        config = text_format.Parse(text, ModelConfig(), allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        raise BadInput(f"{source} is not a Triton configuration: {error!s:.200}") from None
    sequences, hints = config.sequence_batching, Hints()
    if any(one.HasField("reshape") for side in (config.input, config.output) for one in side):
        raise BadInput(
            f"{source}: `reshape` is not supported; remove it, and send the model's shapes"
        )
    if not config.HasField("sequence_batching"):  # then Triton keeps nothing between requests
        hints.state = {}
    shapes = {one.name: tuple(one.dims) for one in config.input}
    for state in sequences.state:
        for initial in state.initial_state:
            if initial.data_file:
                hints.initial_state[state.input_name] = _initial_state(source, initial.data_file)
        hints.state = {**(hints.state or {}), state.input_name: state.output_name}
        shapes[state.input_name] = tuple(
            (state.initial_state[0] if state.initial_state else state).dims
        )
    for given in sequences.control_input:
        for control in given.control:
            values = [*control.int32_false_true, *control.fp32_false_true, *control.bool_false_true]
            if control.kind not in (_START, _READY) or len(values) != 2:
                raise BadInput(
                    f"{source}: of the controls, only START and READY are supported, each with "
                    f"its false and true values, and {given.name} is not one"
                )
            hints.controls[given.name] = values[1], values[control.kind == _READY]
    if config.max_batch_size:  # otherwise the shapes hold any batch axis, and import finds it
        hints.shapes = {name: shape for name, shape in shapes.items() if shape}
        hints.batch_axes = dict.fromkeys([*shapes, *hints.controls], 0)
    return hints


def _initial_state(source: str, data_file: str) -> bytes:
    """Read a `data_file`, which holds raw values in the folder `initial_state` beside `source`."""
    path = file_beside(Path(source), f"initial_state/{data_file}")
    if path is None or not path.is_file():
        raise BadInput(
            f"{source}: the data_file {data_file!r:.200} is not in initial_state/ beside it"
        )
    return read_bytes(str(path), _MAX_DATA_FILE_BYTES)
