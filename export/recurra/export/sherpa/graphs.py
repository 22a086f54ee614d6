"""Reading what a sherpa-onnx model's graphs declare, and putting them in the forms that we serve.

sherpa-onnx binds tensors by position, so their names mean nothing here either.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

import onnx
from onnx import TensorProto, compose, helper

from recurra.audio.codec import STEP_HOPS
from recurra.core.errors import BadInput
from recurra.export.outside import reading
from recurra.export.outside.roles import Roles
from recurra.export.outside.wrapping import wrap
from recurra.kinds.signature import FREE, Hints, Port
from recurra.runtime.builder import Builder
from recurra.runtime.optimize.editable import graphs

MODEL_TYPES = {"lstm": "LSTM", "zipformer": "Zipformer", "zipformer2": "Zipformer2"}
_SUPPORTED = (
    "Recurra imports sherpa-onnx's streaming LSTM, Zipformer and Zipformer2 transducers, and its "
    "streaming Zipformer2 CTC models"
)
# Other families, by a part of the metadata's `model_type` or of the file's name.
_OTHERS = {
    "encdec": "NeMo",
    "nemo": "NeMo",
    "wenet": "WeNet",
    "paraformer": "Paraformer",
    "whisper": "Whisper",
    "sense_voice": "SenseVoice",
    "moonshine": "Moonshine",
}
_USUAL_MELS = 80
_MAX_WINDOW_FRAMES = 1024
_PREFIX = "model/"


class EncoderLayout(NamedTuple):
    """What an encoder, or a CTC model, declares."""

    model_type: str
    shift_frames: int
    window: Port  # [frames, mels]
    state: list[Port]
    outputs: list[reading.Declared]  # its result, and then the next value of each of `state`


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    """Return a model's metadata by key."""
    return {entry.key: entry.value for entry in model.metadata_props}


def is_quantised(model: onnx.ModelProto) -> bool:
    """Return whether a graph quantises its values with scales that it takes from the batch."""
    nodes = (node for graph in graphs(model.graph) for node in graph.node)
    return any(node.op_type.startswith("DynamicQuantize") for node in nodes)


def encoder_layout(model: onnx.ModelProto, path: str) -> EncoderLayout:
    """Read an encoder's layout, or refuse it with the name of the kind of model that it is."""
    said = metadata(model)
    model_type = said.get("model_type", "")
    if model_type not in MODEL_TYPES:
        clues = f"{model_type} {said.get('model_author', '')} {path}".lower()
        if family := next((name for clue, name in _OTHERS.items() if clue in clues), model_type):
            raise BadInput(f"{path} is a {family:.60} model. {_SUPPORTED}")
        raise BadInput(
            f"{path} has no model_type in its metadata. {_SUPPORTED}. To serve any other model as "
            "tensors, import its .onnx file"
        )
    (x, *state), outputs = (list(side.values()) for side in reading.declared(model))
    if not {"T", "decode_chunk_len"} <= said.keys() or not state:
        raise BadInput(f"{path} is a non-streaming {MODEL_TYPES[model_type]} model. {_SUPPORTED}")
    if said.get("feature", "fbank") != "fbank":
        raise BadInput(f"{path} takes {said['feature']:.60} features; Recurra computes Kaldi's")
    frames, shift = (positive(said, key, path) for key in ("T", "decode_chunk_len"))
    if shift % STEP_HOPS or not shift <= frames <= _MAX_WINDOW_FRAMES:
        raise BadInput(
            f"{path} reads {frames} frames every {shift}; the shift must be a multiple of "
            f"{STEP_HOPS}, and a window at least that and at most {_MAX_WINDOW_FRAMES}"
        )
    if len(outputs) != 1 + len(state) or len(x.shape or ()) != 3:
        raise BadInput(f"{path} should take [batch, frames, mels] and states, and give as many")
    mels = x.shape[2] if x.shape and x.shape[2] != FREE else _USUAL_MELS
    window = Port(name=x.name, dtype=x.dtype, shape=(frames, mels), batch_axis=0)
    return EncoderLayout(model_type, shift, window, [_state(one, path) for one in state], outputs)


def positive(said: Mapping[str, str], key: str, path: str) -> int:
    """Read a positive whole number from a graph's metadata."""
    value = said.get(key, "")
    if not (value.isdecimal() and len(value) < 9 and int(value)):
        raise BadInput(f"{path} should have a number for {key} in its metadata, not {value!r:.40}")
    return int(value)


def _state(one: reading.Declared, path: str) -> Port:
    """Describe a state tensor, whose one free axis is the batch."""
    if one.shape is None or one.shape.count(FREE) != 1:
        raise BadInput(f"{path}'s state {one} should have one free axis, for the batch")
    shape = tuple(size for size in one.shape if size != FREE)
    return Port(name=one.name, dtype=one.dtype, shape=shape, batch_axis=one.shape.index(FREE))


def served_encoder(model: onnx.ModelProto, layout: EncoderLayout, width: int) -> onnx.ModelProto:
    """Return the encoder as `(x0, state) -> (y0, next_state)`, with `width` values a step."""
    result, *updates = layout.outputs
    pairs = {port.name: made.name for port, made in zip(layout.state, updates, strict=True)}
    shape = layout.shift_frames // STEP_HOPS, width
    ports = [Port(name=result.name, dtype=result.dtype, shape=shape, batch_axis=0)]
    ports += [port.model_copy(update={"name": pairs[port.name]}) for port in layout.state]
    roles = Roles([layout.window], layout.state, [], {}, [result], Hints(state=pairs))
    return wrap(reading.relaxed(model), roles, ports)


def served_decoder(model: onnx.ModelProto, context_size: int) -> onnx.ModelProto:
    """Return the decoder as `context -> decoded`."""
    context = helper.make_tensor_value_info("context", TensorProto.INT64, [None, context_size])
    return _renamed(model, [context], "Identity", "decoded")


def served_joiner(model: onnx.ModelProto, encoded: int, decoded: int) -> onnx.ModelProto:
    """Return the joiner as `(encoded, decoded) -> log_probs`, for inputs of the given widths."""
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, width])
        for name, width in (("encoded", encoded), ("decoded", decoded))
    ]
    return _renamed(model, inputs, "LogSoftmax", "log_probs")


def _renamed(
    model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto], last_operator: str, output: str
) -> onnx.ModelProto:
    """Give a graph new inputs, and one output that is an operator's result on its first."""
    model = compose.add_prefix(reading.relaxed(model), _PREFIX)
    b = Builder((f"import_{number}" for number in count()), int8=False)
    for new, old in zip(inputs, model.graph.input, strict=True):
        b.rename(new.name, old.name)
    b.nodes += model.graph.node
    b.rename(b.op(last_operator, model.graph.output[0].name), output)
    made = helper.make_tensor_value_info(output, TensorProto.FLOAT, [None, None])
    return b.replace_graph(model, inputs=inputs, outputs=[made])
