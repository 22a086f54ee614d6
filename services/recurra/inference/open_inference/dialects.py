"""How a model's inputs and results look as the protocol's tensors."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from recurra import tasks
from recurra.api.decoding import MODELS_CHOICE, Decoding
from recurra.api.model_info import ModelInfo
from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_PREDICT_INPUTS
from recurra.engine.pipeline import Takes
from recurra.engine.streams import Model
from recurra.kinds.chunks import check_size
from recurra.kinds.objects import as_object, as_text, json_line
from recurra.kinds.results import Result
from recurra.kinds.signature import FREE, TASK, Port, Signature
from recurra.kinds.tensors import CODES, Layout, Spec, Tensors
from recurra.v1 import open_inference_pb2 as pb

_TEXT = "text"
_DATATYPES = {dtype: dtype.upper().replace("FLOAT", "FP") for dtype in CODES} | {_TEXT: "BYTES"}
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
    """A request holds a row for each input. Several rows need the batch axis first."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    needs_sequence = False

    def __init__(self, info: ModelInfo) -> None:
        self.info = info
        self.batches = all(port.batch_axis == 0 for port in (*self.inputs, *self.outputs))
        self._layout, self._head = lru_cache(256)(self._check), lru_cache(256)(self._make_head)

    def read(self, request: pb.InferRequest) -> list[Any]:
        """Its rows."""
        tensors, raw = request.inputs, request.raw_input_contents[:]
        layout, rows = self._layout(tuple([(t.name, t.datatype, tuple(t.shape)) for t in tensors]))
        if len(raw) != len(layout):
            if raw:
                raise BadInput("`raw_input_contents` needs one entry for each input, or none")
            raw = [_raw(t, spec) for t, spec in zip(tensors, layout, strict=True)]
        return self._rows(layout, rows, raw)

    def wanted(self, request: pb.InferRequest) -> tuple[str, ...]:
        """The outputs that it names."""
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
        """`rows` has the finals of each."""
        layout, parts = self._parts(rows, wanted)
        to.MergeFromString(self._head(layout, len(rows), wanted))
        to.raw_output_contents.extend(parts)

    @abstractmethod
    def _rows(self, layout: Layout, rows: int, raw: list[bytes]) -> list[Any]: ...

    @abstractmethod
    def _parts(
        self, rows: Sequence[list[Any]], wanted: tuple[str, ...]
    ) -> tuple[Layout, list[bytes]]:
        """One row's layout, and the bytes of each wanted output."""

    def _check(self, given: Given) -> tuple[Layout, int]:
        """One row's layout, and how many there are."""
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

    def _make_head(self, layout: Layout, rows: int, wanted: tuple[str, ...]) -> bytes:
        """A response but for its id and values."""
        head = pb.InferResponse(model_name=self.info.name, model_version=str(self.info.version))
        head.parameters["triton_final_response"].bool_param = True
        made = {port.name: (port, spec) for port, spec in zip(self.outputs, layout, strict=True)}
        for port, spec in map(made.__getitem__, wanted):
            shape = full_shape(port.model_copy(update={"shape": spec.shape}), rows)
            head.outputs.add(name=port.name, datatype=datatype_of(port), shape=shape)
        return head.SerializeToString()


class _OfTensors(Dialect):
    def __init__(self, info: ModelInfo) -> None:
        signature = Signature.model_validate(info.recipe)
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self.needs_sequence, self._sizes = signature.stateful, lru_cache(256)(_sizes)
        super().__init__(info)

    def _rows(self, layout: Layout, rows: int, raw: list[bytes]) -> list[Any]:
        sizes = self._sizes(layout)
        if rows == 1 and sizes == list(map(len, raw)):
            return [tuple.__new__(Tensors, (layout, b"".join(raw)))]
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


class _OfText(Dialect):
    """`text` is the plain answer, and `json` the object that the command line would print."""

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
        kind, labels = tasks.get(self.info.task).result_kind.item_type, self.info.labels
        forms: dict[str, Callable[[Result], str]] = {
            "text": as_text,
            "json": lambda result: json_line(as_object(result, kind, labels)),
        }
        results = list(map(Result.of, rows))
        parts = [_packed([forms[name](one).encode() for one in results]) for name in wanted]
        return tuple(Spec(port.name, _TEXT, (1,)) for port in self.outputs), parts


_dialects: WeakKeyDictionary[Model, Dialect] = WeakKeyDictionary()


def dialect_of(model: Model) -> Dialect:
    if (dialect := _dialects.get(model)) is None:
        if model.pipeline.takes is not Takes.TEXT and model.info.task != TASK:
            raise BadInput("speech, series and caption models answer only Recurra's own calls")
        kind = _OfText if model.pipeline.takes is Takes.TEXT else _OfTensors
        dialect = _dialects[model] = kind(model.info)
    return dialect


def datatype_of(port: Port) -> str:
    return _DATATYPES[port.dtype]


def full_shape(port: Port, batch: int) -> list[int]:
    shape = list(port.shape)
    if port.batch_axis is not None:
        shape.insert(port.batch_axis, batch)
    return shape


def reference_of(name: str, version: str) -> str:
    return f"{name}@{version}" if version else name


def value_of(parameter: pb.Parameter) -> Any:
    kind = parameter.WhichOneof("choice")
    return kind and getattr(parameter, kind)


def decoding_of(request: pb.InferRequest) -> Decoding:
    """From the parameters that are named as its fields. A list has one entry."""
    given: dict[str, Any] = {
        name: (value_of(value),) if getattr(MODELS_CHOICE, name) == () else value_of(value)
        for name, value in request.parameters.items()
        if name in Decoding._fields
    }
    return Decoding(**given).checked() if given else MODELS_CHOICE


def _sizes(layout: Layout) -> list[int]:
    check_size(sum(sizes := [spec.size for spec in layout]))
    return sizes


def _raw(tensor: pb.Tensor, spec: Spec) -> bytes:
    """From a tensor that lists its values."""
    if tensor.parameters:
        raise BadInput("an input takes no shared memory; send its values")
    field = _CONTENTS.get(spec.dtype, spec.dtype.rstrip("0123456789"))
    values = getattr(tensor.contents, f"{field}_contents", ())
    if len(values) != math.prod(tensor.shape):
        raise BadInput(
            f"{spec.name} needs {math.prod(tensor.shape):,} values, and {len(values):,} came"
        )
    try:
        return (
            _packed(values)
            if spec.dtype == _TEXT
            else struct.pack(f"<{len(values)}{CODES[spec.dtype]}", *values)
        )
    except struct.error as error:
        raise BadInput(f"{spec.name} holds {spec.dtype}: {error}") from None


def _packed(strings: Sequence[bytes]) -> bytes:
    return b"".join([_LENGTH.pack(len(one)) + one for one in strings])


def _strings(data: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        start, at = at + _LENGTH.size, at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0]
        if at > len(data):
            raise ValueError("a string is cut short")
        yield data[start:at]
