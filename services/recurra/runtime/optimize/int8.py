"""Products in int8, such that a stream never depends on its batch mates.

The input of a product is quantised either with a scale for each row, which needs no sample, or
with one fixed scale that a sample gave, which is faster. Weights have 7 bits (see `builder`).
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import onnx

from recurra.runtime.builder import CONTRIB_DOMAIN, INT8_PRODUCT, quantized
from recurra.runtime.optimize.editable import EditableGraph
from recurra.runtime.optimize.products import LAST_NODES, Product, product_ending_at
from recurra.runtime.session import Array

RANGES_KEY = "recurra.input_ranges"
"""The metadata that holds the range of each product's input, by a checksum of its weights."""

_NARROWEST, _FEWEST_WEIGHTS = 32, 2048  # a smaller product is too cheap to be worth the rounding
_HEADROOM = 1.25  # live input may pass the sample's range, and is clipped beyond this
_AXES_AS_INPUT_OPSET = 18

Ranges = dict[str, tuple[float, float]]


def by_row(graph: EditableGraph) -> bool:
    """Quantise each large product, with a scale for each row of its input."""
    return graph.rewrite(partial(_quantize, None, {}), *LAST_NODES)


def calibrated(graph: EditableGraph) -> bool:
    """Quantise each large product whose input's range is in the model's metadata."""
    ranges = json.loads(graph.metadata.get(RANGES_KEY, "{}"))
    return bool(ranges) and graph.rewrite(partial(_quantize, ranges, {}), *LAST_NODES)


def measure_ranges(graph: EditableGraph, feeds: Iterable[Mapping[str, Array]]) -> Ranges:
    """Return the least and greatest input of each large product over `feeds`."""
    products = (_large_product(graph, node) for node in graph.nodes if node.op_type in LAST_NODES)
    inputs = [(_key(product), product.x) for product in products if product]
    ranges: Ranges = {}
    for values in graph.run(sorted({x for _, x in inputs}), feeds) if inputs else ():
        for key, x in inputs:
            low, high = ranges.get(key, (0, 0))
            ranges[key] = float(values[x].min(initial=low)), float(values[x].max(initial=high))
    return {key: (low, high) for key, (low, high) in ranges.items() if 0 < high - low < np.inf}


def _large_product(graph: EditableGraph, node: onnx.NodeProto) -> Product | None:
    product = product_ending_at(graph, node)
    if not product or product.x in graph.arrays:
        return None
    wide = min(product.weights.shape) >= _NARROWEST and product.weights.size >= _FEWEST_WEIGHTS
    return product if wide else None


def _key(product: Product) -> str:
    """Identify a product by its weights, since passes rename values."""
    bias = b"" if product.bias is None else product.bias.tobytes()
    return f"{zlib.crc32(product.weights.tobytes(), zlib.crc32(bias)):08x}"


def _quantize(
    ranges: Ranges | None,
    made: dict[tuple[str, object], tuple[str, str]],
    graph: EditableGraph,
    node: onnx.NodeProto,
) -> str | None:
    """Build a product in int8. `made` holds the inputs that are quantised already."""
    if not (product := _large_product(graph, node)):
        return None
    if ranges is not None and (key := _key(product)) not in ranges:
        return None
    x, rank = product.x, 2 + product.spatial_axes
    if product.spatial_axes:
        x = graph.op("Transpose", x, perm=[0, *range(2, rank), 1])
    steps, weight_scales = map(graph.constant, quantized(product.weights))
    bias = [] if product.bias is None else [graph.constant(product.bias)]
    multiply = partial(graph.op, INT8_PRODUCT, domain=CONTRIB_DOMAIN)
    if ranges is None:
        one, zero = graph.constant(np.float32(1)), graph.constant(np.uint8(128))
        if (x, None) not in made:
            scales = _row_scales(graph, x)
            made[x, None] = (
                graph.op("QuantizeLinear", graph.op("Div", x, scales), one, zero),
                scales,
            )
        rows, scales = made[x, None]
        y = graph.op("Mul", multiply(rows, steps, one, weight_scales, zero), scales)
        y = graph.op("Add", y, *bias) if bias else y
    else:
        low, high = ranges[key]
        scale = graph.constant(np.float32(_HEADROOM * (high - low) / 255))
        zero = graph.constant(np.uint8(round(255 * low / (low - high))))
        if (x, (low, high)) not in made:
            made[x, (low, high)] = graph.op("QuantizeLinear", x, scale, zero), scale
        rows = made[x, (low, high)][0]
        y = multiply(rows, steps, scale, weight_scales, zero, *(["", *bias] if bias else []))
    if product.spatial_axes:
        y = graph.op("Transpose", y, perm=[0, rank - 1, *range(1, rank - 1)])
    return y


def _row_scales(graph: EditableGraph, x: str) -> str:
    """Build the scale that maps each row of `x` to [-127, 127]."""
    sizes = graph.op("Abs", x)
    if graph.opset < _AXES_AS_INPUT_OPSET:
        peaks = graph.op("ReduceMax", sizes, axes=[-1])
    else:
        peaks = graph.op("ReduceMax", sizes, graph.constant([-1]))
    scales = graph.op("Mul", peaks, graph.constant(np.float32(1 / 127)))
    return graph.op("Add", scales, graph.constant(np.float32(1e-30)))  # a row may be all zeros
