"""Mapping a model's inputs and results to the Open Inference Protocol's named tensors."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.api.model_info import ModelInfo
from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_PREDICT_INPUTS
from recurra.engine.streams import Model
from recurra.kinds.base import result_kind
from recurra.kinds.objects import json_line
from recurra.kinds.signature import FREE, Port, Signature
from recurra.kinds.tensors import DTYPES, Layout, Spec, Tensors, check_size, to_array
from recurra.kinds.text import TextKind
from recurra.v1 import open_inference_pb2 as pb

_TEXT = "text"
_DATATYPES = {dtype: dtype.upper().replace("FLOAT", "FP") for dtype in DTYPES} | {_TEXT: "BYTES"}
_DTYPES = {datatype: dtype for dtype, datatype in _DATATYPES.items()}
_CONTENTS = {
    "int64": "int64",
    "uint64": "uint64",
    "float32": "fp32",
    "float64": "fp64",
    _TEXT: "bytes",
}
_LENGTH = struct.Struct("<I")

Given = tuple[tuple[str, str, tuple[int, ...]], ...]  # each tensor's name, datatype and shape


class Dialect(ABC):
    """Converts between one model's inputs and results and the protocol's tensors.

    A request holds a row for each input. Several rows need the batch axis first.
    """

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    needs_sequence = False

    def __init__(self, info: ModelInfo) -> None:
        self.info = info
        self.batches = all(port.batch_axis == 0 for port in (*self.inputs, *self.outputs))
        self._layout, self._header = lru_cache(256)(self._check), lru_cache(256)(self._make_header)

    def read(self, request: pb.InferRequest) -> list[Any]:
        """Validate a request's tensors, and return the input in each of its rows."""
        tensors, raw = request.inputs, request.raw_input_contents[:]
        layout, rows = self._layout(tuple([(t.name, t.datatype, tuple(t.shape)) for t in tensors]))
        if len(raw) != len(layout):
            if raw:
                raise BadInput("`raw_input_contents` needs one entry for each input, or none")
            raw = [_raw(t, spec) for t, spec in zip(tensors, layout, strict=True)]
        return self._rows(layout, rows, raw)

    def wanted(self, request: pb.InferRequest) -> tuple[str, ...]:
        """Return the names of the outputs that a request asks for: by default, all."""
        names, known = [], [port.name for port in self.outputs]
        for output in request.outputs:
            if output.name not in known:
                raise BadInput(f"the outputs are {', '.join(known)}, not {output.name!r:.60}")
            if not {*output.parameters} <= {"binary_data"}:
                raise BadInput("an output takes no shared memory, and no `classification`")
            names.append(output.name)
        return tuple(dict.fromkeys(names or known))

    def write(
        self, rows: Sequence[list[Any]], wanted: tuple[str, ...], to: pb.InferResponse
    ) -> None:
        """Write the `wanted` outputs into a response. `rows` has each input's finals."""
        layout, parts = self._parts(rows, wanted)
        to.MergeFromString(self._header(layout, len(rows), wanted))
        to.raw_output_contents.extend(parts)

    @abstractmethod
    def _rows(self, layout: Layout, rows: int, raw: list[bytes]) -> list[Any]:
        """Cut each tensor's raw bytes into `rows` inputs of the given layout."""

    @abstractmethod
    def _parts(
        self, rows: Sequence[list[Any]], wanted: tuple[str, ...]
    ) -> tuple[Layout, list[bytes]]:
        """Return one row's output layout, and the bytes of each wanted output for all rows."""

    def _check(self, given: Given) -> tuple[Layout, int]:
        """Check tensors against the model's inputs. Return one row's layout and the batch size."""
        ports, specs, counts = {port.name: port for port in self.inputs}, [], set()
        if sorted(name for name, *_ in given) != sorted(ports):
            names = ", ".join(name for name, *_ in given)
            raise BadInput(f"the model's inputs are {', '.join(ports)}, not {names:.200}")
        for name, datatype, shape in given:
            port, wanted = ports[name], full_shape(ports[name], FREE if self.batches else 1)
            if port.dtype == _TEXT and len(shape) == 1:  # strings may come as a plain list
                shape = (*shape, 1)
            sizes = zip(wanted, shape, strict=False)
            fits = len(shape) == len(wanted) and all(b > 0 and a in (FREE, b) for a, b in sizes)
            if _DTYPES.get(datatype) != port.dtype or not fits:
                raise BadInput(
                    f"{name} is {_DATATYPES[port.dtype]} {wanted}, not {datatype:.20} "
                    f"{list(shape[:20])}"
                )
            own = tuple(size for axis, size in enumerate(shape) if axis != port.batch_axis)
            specs.append(Spec(name, port.dtype, own))
            counts.add(shape[0] if self.batches else 1)
        if len(counts) > 1:
            raise BadInput("the inputs have batches of different sizes")
        if (rows := counts.pop()) > MAX_PREDICT_INPUTS:
            raise TooLarge(f"a request has a batch of {rows}; the limit is {MAX_PREDICT_INPUTS}")
        return tuple(specs), rows

    def _make_header(self, layout: Layout, rows: int, wanted: tuple[str, ...]) -> bytes:
        """Serialise all of a response but its id and values, which is then cached."""
        header = pb.InferResponse(model_name=self.info.name, model_version=str(self.info.version))
        header.parameters["triton_final_response"].bool_param = True
        made = {port.name: (port, spec) for port, spec in zip(self.outputs, layout, strict=True)}
        for port, spec in map(made.__getitem__, wanted):
            shape = full_shape(port.model_copy(update={"shape": spec.shape}), rows)
            header.outputs.add(name=port.name, datatype=datatype_of(port), shape=shape)
        return header.SerializeToString()


class _TensorDialect(Dialect):
    """For a model with a signature, whose own tensors are the protocol's."""

    def __init__(self, info: ModelInfo, signature: Signature) -> None:
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self.needs_sequence, self._sizes = signature.stateful, lru_cache(256)(_sizes)
        super().__init__(info)

    def _rows(self, layout: Layout, rows: int, raw: list[bytes]) -> list[Any]:
        sizes = self._sizes(layout)
        if rows == 1 and sizes == list(map(len, raw)):
            return [Tensors(layout, b"".join(raw))]
        for spec, size, data in zip(layout, sizes, raw, strict=True):
            if len(data) != size * rows:
                raise BadInput(f"{spec.name} needs {size * rows:,} bytes, and {len(data):,} came")
        parts = list(zip(sizes, raw, strict=True))
        return [
            Tensors(layout, b"".join([data[n * size : (n + 1) * size] for size, data in parts]))
            for n in range(rows)
        ]

    def _parts(
        self, rows: Sequence[list[Any]], wanted: tuple[str, ...]
    ) -> tuple[Layout, list[bytes]]:
        layout, data = rows[0][0]
        if len(rows) == len(layout) == 1:
            return layout, [data]
        if any(row[0].layout != layout for row in rows):
            raise BadInput("the rows' outputs differ in shape; send them one at a time")
        parts = [{spec.name: data for spec, data in row[0].parts()} for row in rows]
        return layout, [b"".join([row[name] for row in parts]) for name in wanted]


class _TextDialect(Dialect):
    """For a model that takes text, which gets the input `text` and two outputs.

    `text` is the plain answer, and `json` the object that the command line would print.
    """

    inputs = (Port(name="text", dtype=_TEXT, shape=(1,), batch_axis=0),)
    outputs = (*inputs, inputs[0].model_copy(update={"name": "json"}))

    def _rows(self, layout: Layout, rows: int, raw: list[bytes]) -> list[Any]:
        try:
            texts = [data.decode() for data, _ in zip(_strings(raw[0]), range(rows), strict=True)]
        except (ValueError, struct.error):
            raise BadInput(f"text must hold {rows} strings in UTF-8") from None
        return texts

    def _parts(
        self, rows: Sequence[list[Any]], wanted: tuple[str, ...]
    ) -> tuple[Layout, list[bytes]]:
        kind, labels = result_kind(self.info.result_kind), self.info.labels
        forms: dict[str, Callable[[list[Any]], str]] = {
            "text": kind.as_text,
            "json": lambda items: json_line(kind.as_object(items, labels)),
        }
        parts = [_packed([forms[name](items).encode() for items in rows]) for name in wanted]
        return tuple(Spec(port.name, _TEXT, (1,)) for port in self.outputs), parts


_dialects: WeakKeyDictionary[Model, Dialect] = WeakKeyDictionary()


def dialect_of(model: Model) -> Dialect:
    """Return a loaded model's dialect, or refuse a model that the protocol cannot carry."""
    if (dialect := _dialects.get(model)) is None:
        if isinstance(model.pipeline.input_kind, TextKind):
            dialect = _TextDialect(model.info)
        elif model.pipeline.signature:
            dialect = _TensorDialect(model.info, model.pipeline.signature)
        else:
            raise BadInput("speech, series and caption models answer only Recurra's own calls")
        _dialects[model] = dialect
    return dialect


def datatype_of(port: Port) -> str:
    """Return the protocol's name for a tensor's type."""
    return _DATATYPES[port.dtype]


def full_shape(port: Port, batch: int) -> list[int]:
    """Return a tensor's shape with its batch axis, if it has one, of size `batch`."""
    shape = list(port.shape)
    if port.batch_axis is not None:
        shape.insert(port.batch_axis, batch)
    return shape


def reference_of(name: str, version: str) -> str:
    """Return NAME@VERSION, or NAME alone for the live version."""
    return f"{name}@{version}" if version else name


def value_of(parameter: pb.Parameter) -> Any:
    """Return a parameter's value, whatever its type, or None if it has none."""
    kind = parameter.WhichOneof("choice")
    return kind and getattr(parameter, kind)


def decoding_of(request: pb.InferRequest) -> Decoding:
    """Read decoding settings from the parameters of the same names. A list gets one entry."""
    given: dict[str, Any] = {
        name: (value_of(value),) if getattr(DEFAULT_DECODING, name) == () else value_of(value)
        for name, value in request.parameters.items()
        if name in Decoding._fields
    }
    return Decoding(**given).checked() if given else DEFAULT_DECODING


def raw_from_json(name: str, datatype: str, values: list[Any]) -> bytes:
    """Return the raw bytes of a tensor's JSON `data`, which is flat or nested."""
    if datatype not in _DTYPES:
        raise BadInput(f"{name:.60} has the type {datatype!r:.20}; use {', '.join(_DTYPES)}")
    if _DTYPES[datatype] != _TEXT:
        return to_array(f"{name:.60}", values, _DTYPES[datatype]).tobytes()
    strings = [one for row in values for one in (row if isinstance(row, list) else [row])]
    if not all(isinstance(one, str) for one in strings):
        raise BadInput(f"{name:.60} holds BYTES: give it strings")
    return _packed([one.encode() for one in strings])


def raw_to_json(datatype: str, raw: bytes) -> list[Any]:
    """Return a tensor's values as a flat list."""
    if _DTYPES[datatype] == _TEXT:
        return [one.decode() for one in _strings(raw)]
    return list(np.frombuffer(raw, _DTYPES[datatype]).tolist())


def _sizes(layout: Layout) -> list[int]:
    """Return each tensor's size in bytes, after checking their total against the limit."""
    check_size(sum(sizes := [spec.size for spec in layout]))
    return sizes


def _raw(tensor: pb.Tensor, spec: Spec) -> bytes:
    """Return the raw bytes of a tensor that lists its values in `contents`."""
    if tensor.parameters:
        raise BadInput("an input takes no shared memory; send its values")
    field = _CONTENTS.get(spec.dtype, spec.dtype.rstrip("0123456789"))
    values = getattr(tensor.contents, f"{field}_contents", ())
    if len(values) != math.prod(tensor.shape):
        raise BadInput(
            f"{spec.name} needs {math.prod(tensor.shape):,} values, and {len(values):,} came"
        )
    if spec.dtype == _TEXT:
        return _packed(values)
    return to_array(spec.name, list(values), spec.dtype).tobytes()


def _packed(strings: Sequence[bytes]) -> bytes:
    """Encode strings as a BYTES tensor: each one's length in 4 bytes, then itself."""
    return b"".join([_LENGTH.pack(len(one)) + one for one in strings])


def _strings(data: bytes) -> Iterator[bytes]:
    """Decode the strings of a BYTES tensor."""
    at = 0
    while at < len(data):
        start, at = at + _LENGTH.size, at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0]
        if at > len(data):
            raise ValueError("a string is cut short")
        yield data[start:at]
