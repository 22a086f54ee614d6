"""Short one-dimensional convolutions as matrix products, for the CPU.

ONNX Runtime convolves one row of a batch at a time. A streaming model's rows are a few steps long,
and one product for the whole batch is then several times faster.
"""

import tempfile
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from recurra.runtime.builder import Builder, attributes_of
from recurra.runtime.optimize.editable import EditableGraph, graphs, subgraphs

_MAX_STEPS = 32


def run(graph: EditableGraph) -> bool:
    """Apply `as_products` as a pass."""
    nested = (n for node in graph.nodes for g in subgraphs(node) for i in graphs(g) for n in i.node)
    if not any(map(_may_suit, chain(graph.nodes, nested))):
        return False
    if (faster := as_products(model := graph.to_model())) is not model:
        graph.load(faster)
    return faster is not model


def _may_suit(node: onnx.NodeProto) -> bool:
    if node.op_type != "Conv":
        return False
    given = attributes_of(node)
    return given.get("group", 1) == 1 and len(given.get("kernel_shape", ())) <= 1


def as_products(model: onnx.ModelProto) -> onnx.ModelProto:
    """Rewrite as matrix products the short convolutions whose weights and length are fixed."""
    if not any(node.op_type == "Conv" for graph in graphs(model.graph) for node in graph.node):
        return model
    folded = onnx.shape_inference.infer_shapes(_folded(model))
    graph, b = folded.graph, Builder((f"product_{number}" for number in count()), int8=False)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {v.name: v.type.tensor_type.shape.dim for v in (*graph.input, *graph.value_info)}
    for node in graph.node:
        fixed = node.op_type == "Conv" and all(name in weights for name in node.input[1:] if name)
        shape: Any = shapes.get(node.input[0], ()) if fixed else ()
        arrays = (numpy_helper.to_array(weights[name]) for name in node.input[1:] if name)
        if not (len(shape) == 3 and _rewrite(b, node, shape[2].dim_value, *arrays)):
            b.nodes.append(node)
    if not b.constants:
        return model
    faster = b.replace_graph(model, initializer=graph.initializer)
    faster.metadata_props.extend(model.metadata_props)
    return faster


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with its constants folded and its constant branches inlined."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(path := Path(folder, "folded.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load_from_string(path.read_bytes())


def _rewrite(
    b: Builder, node: onnx.NodeProto, length: int, kernel: np.ndarray, *bias: np.ndarray
) -> bool:
    """Add a Conv node's equivalent in im2col form, or return False if it is not suited."""
    given = attributes_of(node)
    (before, after), (stride,) = given.get("pads", (0, 0)), given.get("strides", (1,))
    taps = np.arange(kernel.shape[2]) * given.get("dilations", (1,))[0]
    starts = np.arange(0, length + before + after - taps[-1], stride)
    plain = given.get("group", 1) == 1 and given.get("auto_pad", b"NOTSET") == b"NOTSET"
    if not (plain and length and 0 < len(starts) <= _MAX_STEPS and kernel.dtype == np.float32):
        return False
    x = b.op("Transpose", node.input[0], perm=[0, 2, 1])  # [batch, time, channels]
    if before or after:
        x = b.op("Pad", x, b.constant([0, before, 0, 0, after, 0]))
    windows = b.op("Gather", x, b.constant(starts[:, None] + taps), axis=1)
    windows = b.op("Reshape", windows, b.constant([0, 0, -1]))
    y = b.op("MatMul", windows, b.constant(kernel.transpose(2, 1, 0).reshape(-1, len(kernel))))
    y = b.op("Add", y, b.constant(bias[0])) if bias else y
    b.rename(b.op("Transpose", y, perm=[0, 2, 1]), node.output[0])
    return True
