"""Wrapping an outside graph in the standard form that the server runs.

That form has inputs `x0`, `x1`... and outputs `y0`, `y1`... with the batch first, and all that a
stream keeps as one float32 `state` that starts at zero.
"""

import math
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from recurra.export.outside.roles import Context, Roles
from recurra.kinds.signature import FREE, Port
from recurra.runtime.builder import Builder
from recurra.runtime.optimize.editable import graphs
from recurra.runtime.session import Array

_PREFIX = "model/"
_LAST = np.iinfo(np.int64).max


def wrap(inner: onnx.ModelProto, roles: Roles, outputs: list[Port]) -> onnx.ModelProto:
    """Return the model in the served form. `outputs` describes every output, the state's too."""
    model = onnx.ModelProto()
    model.CopyFrom(inner)
    add_prefix(model.graph, _PREFIX)
    b = _Wrapper()
    for name, value in roles.constants.items():
        b.rename(b.constant(value), _PREFIX + name)
    for number, port in enumerate(roles.sent):
        context = roles.context_of(port)
        b.feed_input(b.with_context(f"x{number}", port, context) if context else f"x{number}", port)
    kept = {port.name: b.reserve(port.shape, port.dtype) for port in roles.state}
    for port in roles.state:
        stored = b.load_state(kept[port.name], port.shape, port.dtype)
        initial = roles.initial_state.get(port.name)
        b.feed_input(stored if initial is None else b.starting_from(initial, stored), port)
    for port in roles.controls:
        b.feed_input(b.control(port, *roles.hints.controls[port.name]), port)
    b.nodes += model.graph.node

    made = {port.name: port for port in outputs}
    shown = [made[one.name] for one in roles.outputs]
    for number, port in enumerate(shown):
        b.rename(b.read_output(port), f"y{number}")
    for port in roles.state:
        b.store_state(kept[port.name], b.read_output(made[roles.pairs[port.name]]), port.dtype)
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


_Span = tuple[int, int]  # the start and end of some columns of the state


class _Wrapper(Builder):
    """Builds the nodes around the outside graph, and allots the columns of the state.

    A type that float32 cannot hold takes two columns an element: the rounded value, and the rest.
    """

    def __init__(self) -> None:
        super().__init__((f"import_{number}" for number in count()), int8=False)
        self.size, self.next = 0, dict[_Span, str]()
        self._begun: _Span | None = None  # a column that is 0 until a stream's first chunk has run

    def feed_input(self, value: str, port: Port) -> None:
        """Feed a batch-first value to an input of the model, moving its batch axis as needed."""
        if port.batch_axis is None:
            value = self.op("Squeeze", value, self.constant([0]))
        elif port.batch_axis:
            order = list(range(1, len(port.shape) + 1))
            order.insert(port.batch_axis, 0)
            value = self.op("Transpose", value, perm=order)
        self.rename(value, _PREFIX + port.name)

    def read_output(self, port: Port) -> str:
        """Return an output of the model, with its batch axis first."""
        value, axis = _PREFIX + port.name, port.batch_axis
        if axis is None:
            return self.op("Unsqueeze", value, self.constant([0]))
        others = [at for at in range(len(port.shape) + 1) if at != axis]
        return self.op("Transpose", value, perm=[axis, *others]) if axis else value

    def reserve(self, shape: tuple[int, ...], dtype: str) -> _Span:
        """Allot the columns of the state for one tensor."""
        start = self.size
        self.size += math.prod(shape) * (1 + _is_wide(dtype))
        return start, self.size

    def load_state(self, part: _Span, shape: tuple[int, ...], dtype: str) -> str:
        """Return the tensor that some columns of the state hold."""
        middle = sum(part) // 2
        halves = [(part[0], middle), (middle, part[1])] if _is_wide(dtype) else [part]
        values = [self._cast(self._slice("state", *half, 1), dtype) for half in halves]
        value = self.op("Add", *values) if values[1:] else values[0]
        return self.op("Reshape", value, self.constant([-1, *shape]))

    def store_state(self, part: _Span, value: str, dtype: str) -> None:
        """Make a tensor the next value of some columns of the state."""
        value = self.op("Flatten", value, axis=1)
        self.next[part] = rounded = self._cast(value, "float32")
        if _is_wide(dtype):
            rest = self._cast(self.op("Sub", value, self._cast(rounded, dtype)), "float32")
            self.next[part] = self.op("Concat", rounded, rest, axis=1)

    def with_context(self, value: str, port: Port, context: Context) -> str:
        """Prepend the stream's last values to a chunk, and keep its new last ones."""
        part, axis = self.reserve(context.shape, port.dtype), 1 + context.axis
        value = self.op(
            "Concat", self.load_state(part, context.shape, port.dtype), value, axis=axis
        )
        self.store_state(part, self._slice(value, -context.length, _LAST, axis), port.dtype)
        return value

    def starting_from(self, initial: Array, value: str) -> str:
        """Return `initial` at a stream's first chunk, and the stored `value` after it."""
        if self._begun is None:
            self._begun = self.reserve((), "float32")
            self._mark_begun(self._begun, self.load_state(self._begun, (), "float32"))
        begun = self._cast(self.load_state(self._begun, (1,) * initial.ndim, "float32"), "bool")
        # ONNX Runtime's Where lacks the narrow types, which float32 holds exactly.
        dtype = initial.dtype.name
        common = dtype if dtype in ("int32", "int64", "float64") else "float32"
        choices = self._cast(value, common), self.constant(initial.astype(common))
        return self._cast(self.op("Where", begun, *choices), dtype)

    def _mark_begun(self, part: _Span, begun: str) -> None:
        self.store_state(part, self.op("Max", begun, self.constant(np.float32(1))), "float32")

    def control(self, port: Port, first: float, later: float) -> str:
        """Return a value that is `first` at a stream's first chunk, and `later` after it."""
        part = self.reserve(port.shape, "float32")
        begun = self.load_state(part, port.shape, "float32")
        self._mark_begun(part, begun)
        change = self.op("Mul", begun, self.constant(np.float32(later - first)))
        return self._cast(self.op("Add", change, self.constant(np.float32(first))), port.dtype)

    def _slice(self, value: str, start: int, end: int, axis: int) -> str:
        return self.op("Slice", value, *(self.constant([one]) for one in (start, end, axis)))

    def _cast(self, value: str, dtype: str) -> str:
        return self.op("Cast", value, to=_onnx_type(dtype))


def _is_wide(dtype: str) -> bool:
    """Return whether the type has values that float32 cannot hold exactly."""
    return dtype in ("int32", "int64", "uint32", "uint64", "float64")


def _onnx_type(dtype: str) -> TensorProto.DataType:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value(name: str, dtype: str, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    sizes = [None if size == FREE else size for size in (FREE, *shape)]
    return helper.make_tensor_value_info(name, _onnx_type(dtype), sizes)


def add_prefix(outer: onnx.GraphProto, prefix: str) -> None:
    """Prefix every name in the graph, so that none clashes with those around it."""
    for graph in graphs(outer):
        sparse = [one.values for one in graph.sparse_initializer]
        named: Any
        for named in (*graph.input, *graph.output, *graph.initializer, *sparse):
            named.name = prefix + named.name
        for node in graph.node:
            for names in node.input, node.output:
                names[:] = [name and prefix + name for name in names]
