"""Runs a depthwise one-dimensional convolution as a two-dimensional one, with the batch as width.

ONNX Runtime convolves each channel of each stream by itself in one dimension. In two, it has a
kernel that is vectorised over channels.
"""

import numpy as np
import onnx

from recurra.runtime.builder import attributes_of
from recurra.runtime.optimize.editable import BATCH, EditableGraph


def run(graph: EditableGraph) -> bool:
    """Rewrite each such convolution whose weights and length are fixed."""
    return graph.rewrite(_widen, "Conv")


def _widen(graph: EditableGraph, node: onnx.NodeProto) -> str | None:
    kernel, given = graph.arrays.get(node.input[1]), attributes_of(node)
    if kernel is None or kernel.ndim != 3 or kernel.dtype != np.float32:
        return None
    if not 1 < len(kernel) == given.get("group", 1) or kernel.shape[1] != 1:
        return None
    before, after = graph.shape(node.input[0]), graph.shape(node.output[0])
    if (
        not (before and after)
        or min(before[1:]) < 1
        or given.get("auto_pad", b"NOTSET") != b"NOTSET"
    ):
        return None
    left, right = given.get("pads", (0, 0))
    # The runtime fuses the two inner transposes with its change to and from a blocked layout. The
    # outer ones cancel against those of a model whose values are [time, batch, channels].
    x = graph.op("Transpose", node.input[0], perm=[2, 0, 1])
    x = graph.op("Transpose", graph.reshape(x, (1, before[2], BATCH, before[1])), perm=[0, 3, 1, 2])
    y = graph.op(
        "Conv",
        *(x, graph.constant(kernel[..., None]), *node.input[2:]),
        group=len(kernel),
        pads=[left, 0, right, 0],
        strides=[*given.get("strides", [1]), 1],
        dilations=[*given.get("dilations", [1]), 1],
    )
    y = graph.reshape(graph.op("Transpose", y, perm=[0, 2, 3, 1]), (after[2], BATCH, after[1]))
    return graph.op("Transpose", y, perm=[1, 2, 0])
