"""Folds a scalar factor or offset into the weights and bias of the product beside it."""

import numpy as np
import onnx

from recurra.runtime.builder import Weights, attributes_of
from recurra.runtime.optimize.editable import EditableGraph
from recurra.runtime.optimize.products import LAST_NODES, Product, product_ending_at


def run(graph: EditableGraph) -> bool:
    """Fold the scalars that come before a product, and the offsets that come after one."""
    changed = graph.rewrite(_fold_before, *LAST_NODES)
    return graph.rewrite(_fold_after, "Add") or changed


def _with_scalar(graph: EditableGraph, node: onnx.NodeProto | None) -> tuple[str, float] | None:
    """Return the operands of a commutative node, if one of them is a scalar constant."""
    for value, other in (node.input, node.input[::-1]) if node else ():
        if other in graph.arrays and not graph.arrays[other].ndim:
            return value, float(graph.arrays[other])
    return None


def _fold_before(graph: EditableGraph, node: onnx.NodeProto) -> str | None:
    """Rewrite `product(x * factor + offset)`."""
    if not (layer := _layer(graph, node)):
        return None
    x, offset = _with_scalar(graph, graph.producer(layer.x, "Add")) or (layer.x, 0)
    x, factor = _with_scalar(graph, graph.producer(x, "Mul")) or (x, 1)
    given = attributes_of(node)
    padded = any(given.get("pads", ())) or given.get("auto_pad", b"NOTSET") != b"NOTSET"
    if x == layer.x or (padded and offset):
        return None
    weights = layer.weights
    inputs = tuple(range(1, weights.ndim)) if node.op_type == "Conv" else 0
    bias = offset * weights.sum(inputs, np.float64) + (0 if layer.bias is None else layer.bias)
    return _build(graph, node, x, weights * np.float32(factor), bias)


def _fold_after(graph: EditableGraph, node: onnx.NodeProto) -> str | None:
    """Rewrite `product(x) + offset`."""
    value, offset = _with_scalar(graph, node) or ("", 0)
    last = graph.producer(value, *LAST_NODES)
    if not last or not graph.only_reader(value) or not (layer := _layer(graph, last)):
        return None
    if layer.bias is None:
        return None
    return _build(graph, last, layer.x, layer.weights, layer.bias + np.float32(offset))


def _layer(graph: EditableGraph, node: onnx.NodeProto) -> Product | None:
    """Return the product that a node ends. For any convolution, the weights are its kernel."""
    if node.op_type != "Conv":
        return product_ending_at(graph, node)
    if not all(name in graph.arrays for name in node.input[1:]):
        return None
    kernel, *bias = (graph.arrays[name] for name in node.input[1:])
    layer = Product(node.input[0], kernel, bias[0] if bias else None)
    return layer if kernel.dtype == np.float32 else None


def _build(
    graph: EditableGraph, like: onnx.NodeProto, x: str, weights: Weights, bias: Weights
) -> str:
    factors, terms = graph.constant(weights), graph.constant(bias.astype(np.float32))
    if like.op_type == "Conv":
        return graph.op("Conv", x, factors, terms, **attributes_of(like))
    return graph.op("Add", graph.op("MatMul", x, factors), terms)
