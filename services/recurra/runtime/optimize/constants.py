"""Computes constants ahead of time, with the batch size left free.

An exporter builds each Reshape's target from the shapes of other values, so ONNX Runtime cannot
fold what follows from it. In a Zipformer that includes the positional encodings.
"""

import numpy as np
import onnx

from recurra.runtime.optimize.editable import EditableGraph, reads, symbolic


def run(graph: EditableGraph) -> bool:
    """Replace each value that is the same at any batch size by a constant."""
    static = graph.static_values()
    wanted = sorted(static)
    if not static or not (runs := graph.probe(wanted)):
        return False
    first, second = runs
    same = {name for name in wanted if np.array_equal(first[name], second[name])}
    same -= _compared_with_batch(graph, static, same)
    varying = static - same

    def fold(graph: EditableGraph, node: onnx.NodeProto) -> str | list[str] | None:
        if same.issuperset(node.output):
            return [graph.constant(first[name]) for name in node.output]
        if node.op_type not in ("Reshape", "Expand") or node.input[1] not in varying:
            return None
        (x, target), have = node.input, graph.shape(node.input[0])
        if (sizes := symbolic(first[target].tolist(), second[target].tolist())) is None:
            return None
        if node.op_type == "Expand":  # an axis that has its size already needs none
            have = (1,) * (len(sizes) - len(have)) + have[-len(sizes) :]
            sizes = tuple(1 if a == b else a for a, b in zip(sizes, have, strict=True))
            return graph.op("Expand", x, graph.constant(sizes)) if min(sizes) > 0 else None
        sizes = graph.shape(node.output[0])
        if 0 in sizes or sum(size < 0 for size in sizes) != 1:
            return None
        return graph.reshape(x, sizes)

    changed = graph.rewrite(fold, *{node.op_type for node in graph.nodes})
    return graph.rewrite(_drop_if_idle, "Expand", "Reshape", "Cast") or changed


def _compared_with_batch(graph: EditableGraph, static: set[str], same: set[str]) -> set[str]:
    """Name the values that agree at the probed batch sizes, yet may differ at others.

    Those follow from an ordering or a division of the batch size, as `min(batch, 2)` does.
    """
    unsafe: set[str] = set()
    for node in graph.nodes:
        if static.isdisjoint(node.output):
            continue
        varies = any(name in static and name not in same for name in node.input)
        hides = node.op_type.startswith(("Less", "Greater", "Min", "Max", "Clip", "Div", "Mod"))
        if (varies and hides and same.issuperset(node.output)) or unsafe.intersection(reads(node)):
            unsafe.update(node.output)
    return unsafe


def _drop_if_idle(graph: EditableGraph, node: onnx.NodeProto) -> str | None:
    """Bypass a node whose output has the type and shape of its input."""
    before, after = graph.tensor(node.input[0]), graph.tensor(node.output[0])
    return str(node.input[0]) if before and before == after else None
