"""An outside graph inside one of the form that is served: inputs `x0`, `x1`... and outputs `y0`,
`y1`... with the batch first, and all that a stream keeps as one float `state` that starts at zero.
"""

import math
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from recurra.export.outside.roles import Roles
from recurra.kinds.signature import FREE, Port
from recurra.runtime.builder import Builder
from recurra.runtime.optimize.convolutions import graphs

_PREFIX = "model/"
_LAST = np.iinfo(np.int64).max


def wrap(inner: onnx.ModelProto, roles: Roles, outputs: list[Port]) -> onnx.ModelProto:
    """`outputs` has the state's too."""
    model = onnx.ModelProto()
    model.CopyFrom(inner)
    _add_prefix(model.graph)
    b = _Wrapper()
    for name, value in roles.constants.items():
        b.rename(b.constant(value), _PREFIX + name)
    for number, port in enumerate(roles.sent):
        context = roles.hints.context.get(port.name)
        b.give(b.with_context(f"x{number}", port, context) if context else f"x{number}", port)
    kept = {port.name: b.reserve(port.shape, port.dtype) for port in roles.state}
    for port in roles.state:
        b.give(b.recall(kept[port.name], port.shape, port.dtype), port)
    for port in roles.controls:
        b.give(b.control(port, *roles.hints.controls[port.name]), port)
    b.nodes += model.graph.node

    made = {port.name: port for port in outputs}
    shown = [made[one.name] for one in roles.outputs]
    for number, port in enumerate(shown):
        b.rename(b.take(port), f"y{number}")
    for port in roles.state:
        b.keep(kept[port.name], b.take(made[roles.pairs[port.name]]), port.dtype)
    ins = [_value(f"x{n}", port.dtype, port.shape) for n, port in enumerate(roles.sent)]
    outs = [_value(f"y{n}", port.dtype, (FREE,) * len(port.shape)) for n, port in enumerate(shown)]
    if b.size:
        b.rename(b.op("Concat", *(b.next[part] for part in sorted(b.next)), axis=1), "next_state")
        ins.append(_value("state", "float32", (b.size,)))
        outs.append(_value("next_state", "float32", (b.size,)))
    weights = [*model.graph.initializer, *b.constants]
    graph = helper.make_graph(b.nodes, "imported", ins, outs, weights)
    graph.sparse_initializer.extend(model.graph.sparse_initializer)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


Part = tuple[int, int]  # of a row of state


class _Wrapper(Builder):
    """A value that float32 cannot hold is kept as two: itself rounded, and the rest."""

    def __init__(self) -> None:
        super().__init__((f"import_{number}" for number in count()), int8=False)
        self.size, self.next = 0, dict[Part, str]()

    def give(self, value: str, port: Port) -> None:
        if port.batch_axis is None:
            value = self.op("Squeeze", value, self.constant([0]))
        elif port.batch_axis:
            order = list(range(1, len(port.shape) + 1))
            order.insert(port.batch_axis, 0)
            value = self.op("Transpose", value, perm=order)
        self.rename(value, _PREFIX + port.name)

    def take(self, port: Port) -> str:
        value, axis = _PREFIX + port.name, port.batch_axis
        if axis is None:
            return self.op("Unsqueeze", value, self.constant([0]))
        others = [at for at in range(len(port.shape) + 1) if at != axis]
        return self.op("Transpose", value, perm=[axis, *others]) if axis else value

    def reserve(self, shape: tuple[int, ...], dtype: str) -> Part:
        start = self.size
        self.size += math.prod(shape) * (1 + _is_wide(dtype))
        return start, self.size

    def recall(self, part: Part, shape: tuple[int, ...], dtype: str) -> str:
        middle = sum(part) // 2
        halves = [(part[0], middle), (middle, part[1])] if _is_wide(dtype) else [part]
        values = [self._cast(self._slice("state", *half, 1), dtype) for half in halves]
        value = self.op("Add", *values) if values[1:] else values[0]
        return self.op("Reshape", value, self.constant([-1, *shape]))

    def keep(self, part: Part, value: str, dtype: str) -> None:
        value = self.op("Flatten", value, axis=1)
        self.next[part] = rounded = self._cast(value, "float32")
        if _is_wide(dtype):
            rest = self._cast(self.op("Sub", value, self._cast(rounded, dtype)), "float32")
            self.next[part] = self.op("Concat", rounded, rest, axis=1)

    def with_context(self, value: str, port: Port, context: int) -> str:
        shape = (*port.shape[:-1], context)
        part = self.reserve(shape, port.dtype)
        value = self.op("Concat", self.recall(part, shape, port.dtype), value, axis=-1)
        self.keep(part, self._slice(value, -context, _LAST, -1), port.dtype)
        return value

    def control(self, port: Port, first: float, later: float) -> str:
        part = self.reserve(port.shape, "float32")
        begun = self.recall(part, port.shape, "float32")
        self.keep(part, self.op("Max", begun, self.constant(np.float32(1))), "float32")
        change = self.op("Mul", begun, self.constant(np.float32(later - first)))
        return self._cast(self.op("Add", change, self.constant(np.float32(first))), port.dtype)

    def _slice(self, value: str, start: int, end: int, axis: int) -> str:
        return self.op("Slice", value, *(self.constant([one]) for one in (start, end, axis)))

    def _cast(self, value: str, dtype: str) -> str:
        return self.op("Cast", value, to=_onnx_type(dtype))


def _is_wide(dtype: str) -> bool:
    return dtype in ("int32", "int64", "uint32", "uint64", "float64")


def _onnx_type(dtype: str) -> TensorProto.DataType:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value(name: str, dtype: str, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    sizes = [None if size == FREE else size for size in (FREE, *shape)]
    return helper.make_tensor_value_info(name, _onnx_type(dtype), sizes)


def _add_prefix(outer: onnx.GraphProto) -> None:
    for graph in graphs(outer):
        sparse = [one.values for one in graph.sparse_initializer]
        named: Any
        for named in (*graph.input, *graph.output, *graph.initializer, *sparse):
            named.name = _PREFIX + named.name
        for node in graph.node:
            for names in node.input, node.output:
                names[:] = [name and _PREFIX + name for name in names]
