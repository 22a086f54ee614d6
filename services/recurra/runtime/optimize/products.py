"""Recognising a product with constant weights, whichever operator spells it."""

from typing import NamedTuple

import numpy as np
import onnx

from recurra.runtime.builder import Weights, attributes_of
from recurra.runtime.optimize.editable import EditableGraph

LAST_NODES = "MatMul", "Add", "Gemm", "Conv"
"""The operators that can end a product."""


class Product(NamedTuple):
    """`x @ weights + bias`."""

    x: str
    weights: Weights  # [inputs, outputs]
    bias: Weights | None
    spatial_axes: int = 0  # those of a pointwise convolution, which follow its channels


def product_ending_at(graph: EditableGraph, node: onnx.NodeProto) -> Product | None:
    """Return the float product that `node` ends. A MatMul with a bias ends at its Add."""
    if node.op_type == "Add":
        for first, second in (node.input, node.input[::-1]):
            inner = graph.producer(first, "MatMul")
            if inner and (bias := _bias_after(graph, inner)) is not None and second in graph.arrays:
                return Product(inner.input[0], graph.arrays[inner.input[1]], bias)
        return None
    if (weights := _weights(graph, node)) is None:
        return None
    if node.op_type == "MatMul":
        ends = weights.ndim == 2 and _bias_after(graph, node) is None
        return Product(node.input[0], weights, None) if ends else None
    given, bias = attributes_of(node), None
    if any(node.input[2:]) and (bias := graph.arrays.get(node.input[2])) is None:
        return None
    if node.op_type == "Gemm":
        weights = weights.T if given.get("transB") else weights
        plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
        fits = bias is None or bias.shape == weights.shape[1:]
        return Product(node.input[0], weights, bias) if plain and fits else None
    ones = {given.get("group", 1), *weights.shape[2:], *given.get("strides", ())}
    if ones != {1} or any(given.get("pads", ())):
        return None
    return Product(node.input[0], weights.reshape(len(weights), -1).T, bias, weights.ndim - 2)


def _weights(graph: EditableGraph, node: onnx.NodeProto) -> Weights | None:
    weights = graph.arrays.get(node.input[1])
    return weights if weights is not None and weights.dtype == np.float32 else None


def _bias_after(graph: EditableGraph, matmul: onnx.NodeProto) -> Weights | None:
    """Return the constant vector that is added to a MatMul's result, if nothing else reads that."""
    weights, add = _weights(graph, matmul), graph.only_reader(matmul.output[0], "Add")
    if weights is None or weights.ndim != 2 or add is None:
        return None
    biases = (graph.arrays[name] for name in add.input if name in graph.arrays)
    return next((bias for bias in biases if bias.shape == weights.shape[1:]), None)
