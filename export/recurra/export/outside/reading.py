"""Reading an untrusted ONNX file, normalising it, and listing what it declares."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, version_converter

from recurra.core.errors import BadInput, TooLarge
from recurra.io.files import read_bytes
from recurra.io.model_folder import file_beside
from recurra.kinds.signature import FREE
from recurra.kinds.tensors import DTYPES
from recurra.runtime.optimize.editable import graphs

_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for what import adds
_OLDEST_OPSET = 13  # of the nodes that import and the runtime add


class Declared(NamedTuple):
    """The name, type and shape that a model declares for an input or output."""

    name: str
    dtype: str
    shape: tuple[int, ...] | None  # None if even its rank is unknown
    symbols: tuple[str, ...]  # the name of each axis, if it has one

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} {'' if self.shape is None else list(self.shape)})"


def read_model(source: str) -> onnx.ModelProto:
    """Read an ONNX file, and embed any external data in the model."""
    try:
        model = onnx.load_from_string(read_bytes(source, _MAX_BYTES))
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise BadInput(f"{source} is not an ONNX model")
    room = _MAX_BYTES - model.ByteSize()
    for tensor in _tensors(model):
        if external_data_helper.uses_external_data(tensor):
            room -= _embed_external_data(tensor, source, room)
    return model


def _tensors(message: object) -> Iterator[onnx.TensorProto]:
    """Yield every tensor of a message, those in subgraphs, attributes and functions included."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():  # type: ignore[attr-defined]
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from _tensors(part)


def _embed_external_data(tensor: onnx.TensorProto, source: str, room: int) -> int:
    """Load a tensor's data from a file in the model's folder, and return its size in bytes."""
    where = {entry.key: entry.value for entry in tensor.external_data}
    location = where.get("location", "")
    try:
        path = file_beside(Path(source), location) if Path(source).is_file() else None
        if path is None:
            raise BadInput(f"{source} has external data outside its folder: {location!r:.200}")
        offset = int(where.get("offset", 0))
        length = int(where.get("length", path.stat().st_size - offset))
        if length > room:
            raise TooLarge(f"{source} is over the limit of {_MAX_BYTES:,} bytes, with its data")
        if not path.is_file() or min(offset, length) < 0 or offset + length > path.stat().st_size:
            raise ValueError("it is too short")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except (OSError, ValueError) as error:
        message = f"cannot read {source}'s external data {location!r:.200}: {error}"
        raise BadInput(message) from error
    del tensor.external_data[:]
    tensor.data_location = onnx.TensorProto.DEFAULT
    return length


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with each call of one of its functions replaced by the function's nodes."""
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except Exception as error:
        raise BadInput(f"the model's functions cannot be inlined: {error!s:.200}") from error


def relaxed(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy with a recent enough opset, and no shapes that pin its batch or length."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    _unpin_reshapes(copy.graph)
    opset = max((one.version for one in model.opset_import if not one.domain), default=None)
    try:
        if opset is None:
            copy.opset_import.append(helper.make_opsetid("", _OLDEST_OPSET))
        elif opset < _OLDEST_OPSET:
            copy = version_converter.convert_version(copy, _OLDEST_OPSET)
    except Exception as error:
        raise BadInput(
            f"the model has opset {opset}, and cannot be converted; export it with opset "
            f"{_OLDEST_OPSET} or later: {error!s:.200}"
        ) from error
    copy.ir_version = max(copy.ir_version, 7)
    weights = {tensor.name for tensor in copy.graph.initializer}
    kept = [value for value in copy.graph.input if value.name not in weights]
    copy.graph.ClearField("input")
    copy.graph.input.extend(kept)
    for graph in graphs(copy.graph):
        graph.ClearField("value_info")
        for value in [*graph.output, *graph.input]:
            if value.type.HasField("tensor_type"):
                for dim in value.type.tensor_type.shape.dim:
                    dim.Clear()
    return copy


def _unpin_reshapes(graph: onnx.GraphProto) -> None:
    """Let the `Reshape` that joins a recurrent node's directions take any batch and length.

    PyTorch's default exporter writes the example's sizes there.
    """
    producers = {name: node for node in graph.node for name in node.output}
    values = *graph.value_info, *graph.output
    shapes = {value.name: value.type.tensor_type.shape.dim for value in values}
    for node in graph.node:
        moved = producers.get(node.input[0]) if node.op_type == "Reshape" else None
        source = producers.get(moved.input[0]) if moved and moved.op_type == "Transpose" else None
        if source and source.op_type in ("LSTM", "GRU", "RNN") and len(node.input) == 2:
            before, after = (shapes.get(name, [])[:] for name in (node.input[0], node.output[0]))
            if len(after) == 3 and after[:2] == before[:2]:
                node.input[1] = f"{node.output[0]}:shape"
                node.ClearField("attribute")  # with `allowzero`, 0 would not copy a size
                shape = helper.make_tensor(node.input[1], onnx.TensorProto.INT64, [3], [0, 0, -1])
                graph.initializer.append(shape)


def declared(model: onnx.ModelProto) -> tuple[dict[str, Declared], dict[str, Declared]]:
    """Return the model's inputs, weights aside, and its outputs, each by name."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {one.name: _declared(one) for one in model.graph.input if one.name not in weights}
    return inputs, {one.name: _declared(one) for one in model.graph.output}


def _declared(value: onnx.ValueInfoProto) -> Declared:
    kind = value.type.tensor_type
    known = kind.elem_type in helper.get_all_tensor_dtypes()
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name if known else ""
    if dtype not in DTYPES:
        raise BadInput(f"the model's {value.name} is not a tensor of one of: {', '.join(DTYPES)}")
    shape = tuple(dim.dim_value if dim.dim_value > 0 else FREE for dim in kind.shape.dim)
    symbols = tuple(dim.dim_param for dim in kind.shape.dim)
    return Declared(value.name, dtype, shape if kind.HasField("shape") else None, symbols)


def could_pair(given: Declared, made: Declared) -> bool:
    """Return whether the output `made` has a type and shape that could feed the input `given`."""
    if given.shape is None or made.shape is None:
        return given.dtype == made.dtype
    sizes = zip(given.shape, made.shape, strict=False)
    same = all(a == b or FREE in (a, b) for a, b in sizes)
    return given.dtype == made.dtype and len(given.shape) == len(made.shape) and same
