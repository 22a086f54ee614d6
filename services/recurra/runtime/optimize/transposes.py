"""Replaces a Transpose that moves only axes of length 1 by a Reshape, which copies nothing."""

import onnx

from recurra.runtime.builder import attributes_of
from recurra.runtime.optimize.editable import EditableGraph


def run(graph: EditableGraph) -> bool:
    """Rewrite each such node that is beside a reshape. ONNX Runtime may cancel any other."""
    return graph.rewrite(_as_reshape, "Transpose")


def _as_reshape(graph: EditableGraph, node: onnx.NodeProto) -> str | None:
    (x,), (y,) = node.input, node.output
    if not (graph.producer(x, "Reshape") or graph.only_reader(y, "Reshape", "Flatten")):
        return None
    shape, order = graph.shape(x), attributes_of(node).get("perm")
    if not order or 0 in shape or sum(size < 0 for size in shape) != 1:
        return None
    moved = [axis for axis in order if shape[axis] != 1]
    return graph.reshape(x, tuple(shape[a] for a in order)) if moved == sorted(moved) else None
