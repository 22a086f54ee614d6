"""Rewriting a graph for I/O binding, so that its state stays on the device.

The inputs and outputs named below become tables of rows, [rows, width]. An input gains `NAME.rows`,
which the graph gathers by. An output gains `NAME.check`, which has the shape of its row numbers
and is NaN for a row that is not finite.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from recurra.runtime.builder import Builder
from recurra.runtime.cuda.device_view import DeviceView
from recurra.runtime.cuda.gather_scatter import DeviceGraph, gather_scatter_for
from recurra.runtime.device import Device

# For an input, which of its axes the row numbers stand for. A row is the other axes, flattened.
_INPUTS = {"state": (0,), "keys": (0, 3), "values": (0, 2)}
# For an output, how many of its first axes do.
_OUTPUTS = {"state": 1, "next_state": 1, "keys": 2, "values": 2}


def with_io_binding(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with tables and row numbers for its state, as the module describes."""
    graph, b = model.graph, Builder((f"bound_{number}" for number in count()), int8=False)
    inputs, outputs = [], []
    for value in graph.input:
        if value.name not in _INPUTS:
            inputs.append(value)
            continue
        name, axes, dims = value.name, _INPUTS[value.name], value.type.tensor_type.shape.dim
        others = [axis for axis in range(len(dims)) if axis not in axes]
        rows = b.op("Gather", f"{name}.table", f"{name}.rows")
        if len(axes) > 1:
            shape = b.constant([*[0] * len(axes), *(dims[axis].dim_value for axis in others)])
            order = np.argsort([*axes, *others]).tolist()
            rows = b.op("Transpose", b.op("Reshape", rows, shape), perm=order)
        b.rename(rows, name)
        inputs.append(_value_info(f"{name}.table", TensorProto.FLOAT, 2))
        inputs.append(_value_info(f"{name}.rows", TensorProto.INT64, len(axes)))
    b.nodes += graph.node
    for value in graph.output:
        if value.name not in _OUTPUTS:
            outputs.append(value)
            continue
        name, leading = value.name, _OUTPUTS[value.name]
        row_axes = range(leading, len(value.type.tensor_type.shape.dim))
        b.rename(b.op("Flatten", name, axis=leading), f"{name}.table")
        zeros = b.op("Sub", name, name)  # NaN wherever the value is NaN or infinite
        b.rename(b.op("ReduceSum", zeros, b.constant([*row_axes]), keepdims=0), f"{name}.check")
        outputs.append(_value_info(f"{name}.table", TensorProto.FLOAT, 2))
        outputs.append(_value_info(f"{name}.check", TensorProto.FLOAT, leading))
    return b.replace_graph(model, inputs=inputs, outputs=outputs)


def _value_info(name: str, kind: int, rank: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, [None] * rank)


class IoBindingGraph(DeviceGraph):
    """Runs like the original graph, with a `DeviceView` for what stays on the device."""

    def __init__(self, model: onnx.ModelProto, device: Device) -> None:
        self._gather_scatter = gather_scatter_for(device)
        super().__init__(with_io_binding(model), device)
        self.input_shapes = {
            value.name: [dim.dim_value or None for dim in value.type.tensor_type.shape.dim]
            for value in model.graph.input
        }

    def run(self, outputs: Sequence[str], inputs: Mapping[str, Any]) -> list[Any]:
        feed, targets = {}, dict[str, str]()
        for name, value in inputs.items():
            if name in _INPUTS:
                feed[f"{name}.table"], feed[f"{name}.rows"] = value.table, value.numbers
            else:
                feed[name] = value
        for name in outputs:
            kept = {f"{name}.table": "device", f"{name}.check": "host"}
            targets |= kept if name in _OUTPUTS else {name: "host"}
        values = iter(self.run_bound(feed, targets))
        return [
            self._view(next(values), next(values)) if name in _OUTPUTS else next(values).numpy()
            for name in outputs
        ]

    def _view(self, table: Any, check: Any) -> DeviceView:
        """Wrap the `NAME.table` and `NAME.check` of an output as a view."""
        finite = np.isfinite(check.numpy())
        return DeviceView(
            self._gather_scatter, table, np.arange(finite.size).reshape(finite.shape), finite
        )
