"""Runs an LSTM over whole sequences as ONNX Runtime's fused int8 node, with constant scales.

That node quantises its input, and its state at every step, by their range over the batch, so a
row's result would depend on the other rows. Here every row gains two input columns and two hidden
units with zero weights, which hold the largest and smallest values that any other can have. So the
range never changes.
"""

from functools import cache

import numpy as np
import onnx.parser

from recurra.runtime.builder import CONTRIB_DOMAIN, INT8_LSTM, Builder, Weights, quantized
from recurra.runtime.device import Device
from recurra.runtime.session import Graph

_EDGES = np.array([1, -1], np.float32)
_INPUT_EDGE = 1.001  # a bounded value may pass 1 by rounding
_SATURATED = 30


@cache
def peak(operator: str, low: float, high: float) -> float:
    """Return the float32 in [low, high) at which ONNX Runtime's activation is largest.

    Its approximation exceeds 1 just before it saturates.
    """
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[n] x) => (float[n] y) '
    text += f"{{ y = {operator}(x) }}"
    first, last = np.array([low, high], np.float32).view(np.int32)
    every = np.arange(first, last, dtype=np.int32).view(np.float32)
    (values,) = Graph(onnx.parser.parse_model(text), Device()).run(["y"], {"x": every})
    return float(every[values.argmax()])


def fused_lstm(
    b: Builder, x: str, lengths: str, inward: Weights, recurrent: Weights, bias: Weights
) -> str:
    """Build the fused node, and return the LSTM's output sequence. `x` must lie in [-1, 1].

    `inward`, `recurrent` and `bias` are the ONNX operator's W, R and B.
    """
    directions, _, hidden = recurrent.shape

    def widened(weights: Weights) -> list[str]:
        """Pad weights for the extra columns and units, and add them quantised, with scales."""
        gates: Weights = weights.reshape(directions, 4, hidden, -1)
        gates = np.pad(gates, [(0, 0), (0, 0), (0, 2), (0, 2)])
        gates = gates.reshape(directions, 4 * (hidden + 2), -1)
        steps, scales = map(np.stack, zip(*(quantized(one.T) for one in gates), strict=True))
        return list(map(b.constant, (steps, scales, np.zeros(scales.shape, np.int8))))

    def for_each_row(values: Weights, *leading: str) -> str:
        """Broadcast `values` over the `leading` dimensions."""
        return b.op("Expand", b.constant(values), b.op("Concat", *leading, b.constant([1]), axis=0))

    # ONNX's gates are input, output, forget and cell. The new units keep the cell that they have.
    biases = np.zeros((directions, 2, 4, hidden + 2), np.float32)
    biases[..., :hidden] = bias.reshape(directions, 2, 4, hidden)
    biases[:, 0, :, hidden:] = [[-_SATURATED], [peak("Sigmoid", 14, 20)], [_SATURATED], [0]]
    n_directions, batch = b.constant([directions]), b.op("Shape", x, start=1, end=2)
    state = [
        for_each_row(np.pad(_EDGES * edge, (hidden, 0)), n_directions, batch)
        for edge in (1, peak("Tanh", 7, 10))
    ]
    x = b.op("Concat", x, for_each_row(_EDGES * _INPUT_EDGE, b.op("Shape", x, end=2)), axis=2)
    (w, *w_scale), (r, *r_scale) = widened(inward), widened(recurrent)
    y = b.op(
        INT8_LSTM,
        *(x, w, r, b.constant(biases.reshape(directions, -1)), lengths, *state, ""),
        *(*w_scale, *r_scale),
        hidden_size=hidden + 2,
        direction="bidirectional" if directions == 2 else "forward",
        domain=CONTRIB_DOMAIN,
    )
    return b.op("Slice", y, *(b.constant([one]) for one in (0, hidden, 3)))
