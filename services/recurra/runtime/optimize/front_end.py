"""Runs a convolutional front end on one stream at a time, in a Scan loop.

Its activations take hundreds of kilobytes a stream and its weights are small. So a batch gains
nothing there, and would pass through main memory at every node, where one stream stays in cache.
"""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recurra.runtime.builder import INT8_PRODUCT
from recurra.runtime.optimize.editable import BATCH, EditableGraph, Shape, reads, value_info

_FEWEST_ELEMENTS = 16_384  # of one stream's largest activation, for the loop to pay
# Operators that treat the streams apart, given that the batch stays the first axis of all values.
_SEPARABLE = frozenset(
    {"Abs", "Add", "Concat", "Conv", "Div", "Exp", "LeakyRelu", "Log", "MatMul", "Max", "Mul"}
    | {"Neg", "QuantizeLinear", "ReduceMax", "Relu", "Sigmoid", "Slice", "Sub", "Tanh"}
    | {"Transpose", INT8_PRODUCT}
)


def run(graph: EditableGraph) -> bool:
    """Move into a loop the nodes on images that lead to and follow the first 2-D convolution."""
    kernels = (graph.arrays.get(node.input[1]) for node in graph.nodes if node.op_type == "Conv")
    if not any(kernel is not None and kernel.ndim == 4 for kernel in kernels):
        return False
    before, inside, after = _partition(graph)
    made = [name for node in inside for name in node.output]
    if max((math.prod(graph.shape(name)[1:]) for name in made), default=0) < _FEWEST_ELEMENTS:
        return False
    read = dict.fromkeys(name for node in inside for name in node.input if name)
    inputs = [name for name in read if name not in graph.arrays and name not in made]
    used = {name for node in after for name in reads(node)}.union(graph.outputs)
    outputs = [name for name in made if name in used]
    if not all(_is_float(graph, name) for name in (*inputs, *outputs)):
        return False

    local = {name: next(graph.names) for name in (*read, *made)}
    shapes = {name: (1, *graph.shape(name)[1:]) for name in (*inputs, *outputs)}
    for node in inside:
        for names in node.input, node.output:
            names[:] = [name and local[name] for name in names]
    body = helper.make_graph(
        inside,
        next(graph.names),
        [value_info(local[name], np.float32, shapes[name]) for name in inputs],
        [value_info(local[name], np.float32, shapes[name]) for name in outputs],
        [numpy_helper.from_array(graph.arrays[n], local[n]) for n in read if n in graph.arrays],
    )
    graph.nodes = before
    given = [graph.reshape(name, (BATCH, *shapes[name])) for name in inputs]
    results = graph.many("Scan", given, len(outputs), body=body, num_scan_inputs=len(given))
    for result, name in zip(results, outputs, strict=True):
        graph.rename(graph.reshape(result, (BATCH, *shapes[name][1:])), name)
    graph.nodes += after
    graph.tidy()
    return True


def _partition(graph: EditableGraph) -> tuple[list[onnx.NodeProto], ...]:
    """Split the nodes into those before the loop, those in it and those that need its results."""
    before, inside, after = (list[onnx.NodeProto]() for _ in range(3))
    looped, later = set[str](), set[str]()
    for node in graph.nodes:
        given = reads(node)
        follows = not looped.isdisjoint(given)
        starts = not inside and node.op_type == "Conv"
        if (follows or starts) and later.isdisjoint(given) and _is_separable(graph, node):
            inside.append(node)
            looped.update(node.output)
        elif follows or not later.isdisjoint(given):
            after.append(node)
            later.update(node.output)
        else:
            before.append(node)
    return before, inside, after


def _is_separable(graph: EditableGraph, node: onnx.NodeProto) -> bool:
    if node.op_type not in _SEPARABLE:
        return False
    if node.op_type == "Slice":  # it could reverse the batch
        axes = graph.arrays.get("".join(node.input[3:4]))
        if axes is None or (axes % 4 == 0).any():
            return False
    values = [name for name in (*node.input, *node.output) if name and name not in graph.arrays]
    return all(_is_image(graph.shape(name)) for name in values)


def _is_image(shape: Shape) -> bool:
    return len(shape) == 4 and shape[0] == BATCH and min(shape[1:]) > 0


def _is_float(graph: EditableGraph, value: str) -> bool:
    tensor = graph.tensor(value)
    return tensor is not None and tensor.dtype == np.float32
