"""Turns a file's own dynamic quantisation back into float nodes.

Dynamic quantisation takes one scale from the whole batch, so a stream would depend on its batch
mates. The float graph does not, and `int8` may quantise it again. It differs from the file by the
file's own rounding, so an importer applies this pass first, checks it with an int8 tolerance, and
treats the result as the model.
"""

import numpy as np
import onnx
from onnx import TensorProto

from recurra.runtime.builder import INT8_LSTM, INT8_PRODUCT, Weights, attributes_of
from recurra.runtime.optimize.editable import EditableGraph


def run(graph: EditableGraph) -> bool:
    """Rewrite each dynamically quantised product, convolution and LSTM with constant weights."""
    changed = graph.rewrite(_scaled_integers, "Mul")
    changed |= graph.rewrite(_fused_product, "DynamicQuantizeMatMul", INT8_PRODUCT)
    return graph.rewrite(_lstm, INT8_LSTM) or changed


def _weights(graph: EditableGraph, steps: str, scale: str, zero: str, axis: int) -> Weights | None:
    """Return weights in float. A scale for each channel runs along `axis`."""
    if not all(name in graph.arrays for name in (steps, scale, zero) if name):
        return None
    values = graph.arrays[steps].astype(np.float32)
    shape = [-1 if at == axis % values.ndim else 1 for at in range(values.ndim)]
    if zero:
        values -= graph.arrays[zero].reshape(shape)
    weights: Weights = values * graph.arrays[scale].reshape(shape).astype(np.float32)
    return weights


def _scaled_integers(graph: EditableGraph, node: onnx.NodeProto) -> str | None:
    """Rewrite `Cast(MatMulInteger(quantised x, weights)) * (x's scale * the weights' scale)`."""
    for left, right in (node.input, node.input[::-1]):
        cast, scales = graph.producer(left, "Cast"), graph.producer(right, "Mul")
        if not cast or not scales or attributes_of(cast)["to"] != TensorProto.FLOAT:
            continue
        product = graph.producer(cast.input[0], "MatMulInteger", "ConvInteger")
        source = graph.producer(product.input[0], "DynamicQuantizeLinear") if product else None
        if not product or not source or source.output[1] not in scales.input:
            continue
        scale = scales.input[scales.input[0] == source.output[1]]
        operator, zero = product.op_type.removesuffix("Integer"), "".join(product.input[3:])
        weights = _weights(graph, product.input[1], scale, zero, 0 if operator == "Conv" else -1)
        if weights is not None:
            given = attributes_of(product)
            return graph.op(operator, source.input[0], graph.constant(weights), **given)
    return None


def _fused_product(graph: EditableGraph, node: onnx.NodeProto) -> str | None:
    given = [*node.input, *[""] * 4]
    if node.op_type != INT8_PRODUCT:
        x, steps, scale, zero, bias = given[:5]
    elif source := graph.producer(given[0], "DynamicQuantizeLinear"):
        x, steps, scale, zero, bias = source.input[0], given[1], given[3], given[5], given[6]
    else:
        return None
    if (weights := _weights(graph, steps, scale, zero, -1)) is None:
        return None
    y = graph.op("MatMul", x, graph.constant(weights))
    return graph.op("Add", y, bias) if bias else y


def _lstm(graph: EditableGraph, node: onnx.NodeProto) -> list[str] | None:
    x, w, r, *others, w_scale, w_zero, r_scale, r_zero = node.input
    weights = []
    for names in (w, w_scale, w_zero), (r, r_scale, r_zero):
        if not all(name in graph.arrays for name in names):
            return None
        steps, *parameters = (graph.arrays[name].astype(np.float32) for name in names)
        scale, zero = (one.reshape(len(steps), 1, -1) for one in parameters)
        weights.append(graph.constant(((steps - zero) * scale).transpose(0, 2, 1)))
    return graph.many("LSTM", [x, *weights, *others], len(node.output), **attributes_of(node))
