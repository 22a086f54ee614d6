"""Putting the graph of one time step in a `Scan`, so that it takes chunks of any length."""

from collections.abc import Mapping, Sequence
from itertools import count

import onnx
from onnx import helper

from recurra.export.outside.wrapping import add_prefix
from recurra.runtime.builder import Builder

_PREFIX = "step/"


def scanned(
    step: onnx.ModelProto,
    time_axes: Mapping[str, int],
    state_count: int,
    output_axes: Sequence[int | None],
) -> onnx.ModelProto:
    """Return a model that runs `step` once for each index of its inputs' `time_axes`.

    The state is the last inputs and outputs. Each other output is joined on its axis in
    `output_axes`, or is the last step's if that is None.
    """
    model = onnx.ModelProto()
    model.CopyFrom(step)
    add_prefix(model.graph, _PREFIX)
    inputs, outputs = list(step.graph.input), list(step.graph.output)
    sent, state = inputs[: len(inputs) - state_count], inputs[len(inputs) - state_count :]
    results, next_state = outputs[: len(output_axes)], outputs[len(output_axes) :]
    timed = [value for value in sent if value.name in time_axes]
    b = Builder((f"scan_{number}" for number in count()), int8=False)
    for value in sent:
        if value.name not in time_axes:
            b.rename(value.name, _PREFIX + value.name)

    def inside(values: Sequence[onnx.ValueInfoProto]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(_PREFIX + one.name, one.type.tensor_type.elem_type, None)
            for one in values
        ]

    def by_step(name: str) -> str:
        """Return an input as [time, ...], where each step keeps a time axis of length 1."""
        axis, order = time_axes[name], list(range(1 + ranks[name]))
        order[0], order[1 + axis] = 1 + axis, 0
        return b.op("Transpose", b.op("Unsqueeze", name, b.constant([0])), perm=order)

    ranks = {one.name: len(one.type.tensor_type.shape.dim) for one in (*inputs, *outputs)}
    body = helper.make_graph(
        model.graph.node, "step", inside([*state, *timed]), inside([*next_state, *results])
    )
    given = [*(one.name for one in state), *(by_step(one.name) for one in timed)]
    made = b.many("Scan", given, len(outputs), body=body, num_scan_inputs=len(timed))
    for final, output in zip(made, next_state, strict=False):
        b.rename(final, output.name)
    for steps, output, axis in zip(made[state_count:], results, output_axes, strict=True):
        if axis is None:
            b.rename(b.op("Gather", steps, b.constant(-1)), output.name)
            continue
        order = list(range(1 + ranks[output.name]))
        order[0], order[1 + axis] = 1 + axis, 0
        b.rename(
            b.op("Squeeze", b.op("Transpose", steps, perm=order), b.constant([0])), output.name
        )
    looped = b.replace_graph(model, inputs=inputs, outputs=outputs)
    free = dict(time_axes) | {one.name: at for one, at in zip(results, output_axes, strict=True)}
    for value in (*looped.graph.input, *looped.graph.output):
        if (axis := free.get(value.name)) is not None:
            value.type.tensor_type.shape.dim[axis].dim_param = "time"
    return looped
