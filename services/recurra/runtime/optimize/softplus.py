"""Softplus, and activations such as Swoosh that are made of it, with no logarithm.

ONNX Runtime's Log is several times slower than its Exp. Exporters write softplus in many ways, so
each chain of elementwise nodes is evaluated on a grid, and matched by what it computes:

    gain * softplus(x - shift) + slope * x + offset

Then softplus(z) = max(z, 0) + log(1 + exp(-|z|)), whose last term is close to a sum of fractions
`a / (exp(|z|) + b)`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from recurra.runtime.builder import attributes_of
from recurra.runtime.optimize.editable import EditableGraph
from recurra.runtime.session import Array

# Minimax fits of (a, b). The fine one is as exact as float32.
_FINE = ((0.213747073, 0.083790011), (0.435886196, 0.420835621), (0.350366467, 0.85238266))
_COARSE = ((0.98401231, 0.42148278),)  # within 1.3e-3, which is less than a step of int8
_GRID = np.concatenate([[-500, -100], np.linspace(-40, 40, 321), [100, 500]])
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Cast": lambda x: x.astype(np.float64),
    "Div": np.divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Greater": np.greater,
    "IsInf": np.isinf,
    "Less": np.less,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Relu": lambda x: np.maximum(x, 0),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sub": np.subtract,
    "Where": np.where,
}


class _Curve(NamedTuple):
    """A value that is an elementwise function of `source` alone."""

    source: str
    samples: Array  # on `_GRID`
    has_log: bool


class _Fit(NamedTuple):
    gain: float
    shift: float
    slope: float
    offset: float


def run(graph: EditableGraph, *, coarse: bool = False) -> bool:
    """Rewrite each softplus. With `coarse`, it is only exact enough for int8."""
    if not any(node.op_type in ("Log", "Softplus") for node in graph.nodes):
        return False
    rule = partial(_rewrite, _curves(graph), _COARSE if coarse else _FINE)
    return graph.rewrite(rule, *_OPERATORS)


def _curves(graph: EditableGraph) -> dict[str, _Curve]:
    """Evaluate every value that is an elementwise function of one other."""
    curves: dict[str, _Curve] = {}

    def curve_of(value: str) -> _Curve:
        return curves.get(value, _Curve(value, _GRID, has_log=False))

    for node in graph.nodes:
        if node.op_type == "ConstantOfShape":  # perhaps `zeros_like`
            shape, fill = graph.producer(node.input[0], "Shape"), attributes_of(node).get("value")
            if shape and not shape.attribute:
                samples = np.full_like(_GRID, numpy_helper.to_array(fill).item() if fill else 0)
                curves[node.output[0]] = _Curve(curve_of(shape.input[0]).source, samples, False)
        if node.op_type not in _OPERATORS or (node.op_type in ("Max", "Min") and node.input[2:]):
            continue
        if node.op_type == "Cast" and attributes_of(node)["to"] != onnx.TensorProto.FLOAT:
            continue
        # A constant with axes could change the result's rank.
        arrays = {name: graph.arrays[name] for name in node.input if name in graph.arrays}
        scalars = {name: array for name, array in arrays.items() if not array.ndim}
        given = {name: curve_of(name) for name in node.input if name not in scalars}
        if len(sources := {curve.source for curve in given.values()}) != 1:
            continue
        arguments = [given[n].samples if n in given else scalars[n] for n in node.input]
        has_log = node.op_type in ("Log", "Softplus") or any(c.has_log for c in given.values())
        with np.errstate(all="ignore"):
            samples = _OPERATORS[node.op_type](*arguments)
        curves[node.output[0]] = _Curve(sources.pop(), samples, has_log)
    return curves


def _fit(samples: Array) -> _Fit | None:
    """Find the parameters from the two asymptotes, and return them if the whole curve agrees."""
    if samples.dtype != np.float64 or not np.isfinite(samples).all():
        return None
    slope, offset = np.polyfit(_GRID[:2], samples[:2], 1)
    steep, intercept = np.polyfit(_GRID[-2:], samples[-2:], 1)
    if min(abs(gain := steep - slope), abs(steep)) < 1e-3:
        return None
    shift = (offset - intercept) / gain
    fitted = gain * np.logaddexp(_GRID - shift, 0) + slope * _GRID + offset
    if np.abs(fitted - samples).max() > 1e-7:
        return None
    return _Fit(*(round(float(one), 9) for one in (gain, shift, slope, offset)))


def _rewrite(
    curves: dict[str, _Curve],
    fractions: tuple[tuple[float, float], ...],
    graph: EditableGraph,
    node: onnx.NodeProto,
) -> str | None:
    curve = curves.get(node.output[0])
    if not curve or not curve.has_log or not (fit := _fit(curve.samples)):
        return None
    if (source := graph.tensor(curve.source)) and source.dtype != np.float32:
        return None

    def number(value: float) -> str:
        return graph.constant(np.float32(value))

    # The last two nodes are linear, so that `affine` can fold them into the next product.
    steep = fit.gain + fit.slope
    z = graph.op("Add", curve.source, number(-fit.shift)) if fit.shift else curve.source
    growth = graph.op("Exp", graph.op("Abs", z))
    y = graph.op("LeakyRelu", z, alpha=fit.slope / steep)
    for above, below in fractions:
        divisor = graph.op("Add", growth, number(below))
        y = graph.op("Add", y, graph.op("Div", number(above * fit.gain / steep), divisor))
    y = graph.op("Mul", y, number(steep))
    return graph.op("Add", y, number(fit.offset + fit.slope * fit.shift))
