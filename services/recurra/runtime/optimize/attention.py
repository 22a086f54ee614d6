"""Lets attention read its keys and values where they are, with no transposed copy.

A cache is [time, batch, heads, width], and a product wants time among its last two axes.
`FusedMatMul` reads such an operand by strides, provided that the other axes keep their order.
"""

from typing import Any

import numpy as np
import onnx

from recurra.runtime.builder import CONTRIB_DOMAIN, attributes_of
from recurra.runtime.optimize.editable import EditableGraph


def run(graph: EditableGraph) -> bool:
    """Rewrite each product whose second operand is a transposed time-first value."""
    return graph.rewrite(_stride, "MatMul")


def _source(graph: EditableGraph, value: str) -> tuple[str, list[int]]:
    """Return what `value` is a transpose of, and the permutation, which is empty if it is none."""
    node = graph.producer(value, "Transpose")
    order = attributes_of(node).get("perm", []) if node else []
    return (node.input[0], order) if node and order else (value, [])


def _stride(graph: EditableGraph, node: onnx.NodeProto) -> str | None:
    right, order = _source(graph, node.input[1])
    if (rank := len(order)) < 3 or set(order[-2:]) != {0, rank - 1}:
        return None
    first = graph.tensor(node.input[0])
    if not first or len(first.shape) != rank or first.dtype != np.float32:
        return None
    flags: dict[str, Any] = {"transBatchB": 1, "transB": int(order[-1] == 0)}
    # The product's leading axes are in the order of the untransposed operand.
    reorder = [*np.argsort(order[:-2]).tolist(), rank - 2, rank - 1]
    left, left_order = _source(graph, node.input[0])
    left_order = [(left_order or range(rank))[axis] for axis in reorder]
    if left_order == [*range(1, rank - 1), 0, rank - 1]:
        flags["transBatchA"] = 1
    elif left_order != sorted(left_order):
        left = graph.op("Transpose", left, perm=left_order)
    y = graph.op("FusedMatMul", left, right, domain=CONTRIB_DOMAIN, **flags)
    if reorder == sorted(reorder):
        return y
    return graph.op("Transpose", y, perm=np.argsort(reorder).tolist())
