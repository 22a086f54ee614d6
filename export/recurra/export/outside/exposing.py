"""Exposing the state that a model's recurrent nodes keep internal, as new inputs and outputs."""

from collections.abc import Sequence
from dataclasses import replace

import onnx
from onnx import helper

from recurra.core.errors import BadInput
from recurra.export.outside.recurrences import Slot, carried_values
from recurra.kinds.signature import Hints

_BATCH = "batch"


def expose(
    model: onnx.ModelProto, hints: Hints, slots: Sequence[Slot]
) -> tuple[onnx.ModelProto, Hints]:
    """Return a copy of the model with a state pair for each of `slots`, and hints that name them.

    A stream's state starts at zero, and a node may start from a learned value. So what a stream
    keeps is the difference from the node's own initial state.
    """
    if not slots:
        return model, hints
    model = onnx.shape_inference.infer_shapes(model)  # a copy
    graph = model.graph
    types = {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}
    pairs, batch_axes, nodes = dict[str, str](), dict[str, int | None](), []
    for number, node in enumerate(graph.node):
        before, after = [], []
        for slot in [slot for slot in slots if slot.node.proto.output == node.output[:]]:
            given = f"{node.op_type}_{number}:{slot.part}"
            made = pairs[given] = f"{given}:next"
            element, shape = _state_type(slot, types)
            batch_axes[given] = shape.index(_BATCH) if _BATCH in shape else None
            graph.input.append(helper.make_tensor_value_info(given, element, shape))
            graph.output.append(helper.make_tensor_value_info(made, element, shape))
            initial, final = f"{given}:initial", slot.final or f"{given}:final"
            if slot.initial:
                before.append(helper.make_node("Add", [given, slot.initial], [initial]))
                after.append(helper.make_node("Sub", [final, slot.initial], [made]))
            else:
                before.append(helper.make_node("Identity", [given], [initial]))
                after.append(helper.make_node("Identity", [final], [made]))
            node.input.extend([""] * (slot.input_index + 1 - len(node.input)))
            node.output.extend([""] * (slot.output_index + 1 - len(node.output)))
            node.input[slot.input_index], node.output[slot.output_index] = initial, final
        nodes += [*before, node, *after]
    ordered = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(ordered.node)
    state, batch_axes = (hints.state or {}) | pairs, batch_axes | hints.batch_axes
    return model, replace(hints, state=state, batch_axes=batch_axes, exposed=list(pairs))


def _state_type(slot: Slot, types: dict[str, onnx.TypeProto]) -> tuple[int, list[int | str]]:
    """Return the state's element type, and its shape with any batch axis named."""
    node, unknown = slot.node.proto, onnx.TypeProto()
    if node.op_type in ("Loop", "Scan"):
        _, carried, _ = carried_values(node)[slot.output_index]
        kinds = carried.type.tensor_type, types.get(slot.initial, unknown).tensor_type
        kind = next((one for one in kinds if one.shape.dim), kinds[0])
        sizes = [dim.dim_value for dim in kind.shape.dim]
        batch_axis = len(sizes) - 2
    else:
        kind = types.get(node.input[0], unknown).tensor_type  # [time, batch, features]
        hidden = next(one.i for one in node.attribute if one.name == "hidden_size")
        sizes, batch_axis = [1, kind.shape.dim[1].dim_value if kind.shape.dim else 0, hidden], 1
    shape: list[int | str] = [
        _BATCH if axis == batch_axis and size <= 1 else size for axis, size in enumerate(sizes)
    ]
    if not shape or 0 in shape:
        raise BadInput(
            f"the model does not declare the shape of its {node.op_type}'s state; export it with "
            "its state as inputs and outputs"
        )
    return kind.elem_type or onnx.TensorProto.FLOAT, shape
