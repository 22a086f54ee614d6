"""Writes a recurrent node out as matrix products, if it runs for a few steps that are known.

The products may then be int8, and the input's are computed for all steps at once. In float, ONNX
Runtime's fused node is as fast.
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import onnx

from recurra.runtime.builder import Term, Weights
from recurra.runtime.optimize.cells import Gates, cell_of
from recurra.runtime.optimize.editable import EditableGraph

_MAX_STEPS = 32


def run(graph: EditableGraph) -> bool:
    """Unroll each forward LSTM, GRU or RNN that has constant weights and is given its state."""
    return graph.rewrite(_unroll, "LSTM", "GRU", "RNN")


def _unroll(graph: EditableGraph, node: onnx.NodeProto) -> list[str] | None:
    x, w, r, b, lengths, *rest = [*node.input, *[""] * (8 - len(node.input))]
    if not (cell := cell_of(node)) or lengths or rest[2] or not all(rest[: cell.state_parts]):
        return None
    if not all(name in graph.arrays for name in (w, r, b) if name):
        return None
    if len(graph.arrays[w]) != 1 or graph.arrays[w].dtype != np.float32:
        return None
    if not 0 < (steps := next(iter(graph.shape(x)), 0)) <= _MAX_STEPS:
        return None
    inward, recurrent = graph.arrays[w][0].T, graph.arrays[r][0].T
    biases = graph.arrays[b][0] if b else np.zeros(2 * inward.shape[1], np.float32)
    projected: dict[int, list[str]] = {}  # by a gate's first column, the input's part at each step

    @cache
    def recurrent_weights(start: int, stop: int) -> str:
        return graph.constant(recurrent[:, start:stop])

    def project(step: int, columns: slice, terms: Sequence[Term], bias: Weights) -> str:
        if columns.start not in projected:
            whole = graph.linear([Term(x, inward[:, columns], False)], bias)
            sizes = graph.constant([1] * steps)
            parts = graph.many("Split", [whole, sizes], steps) if steps > 1 else [whole]
            projected[columns.start] = parts
        total = projected[columns.start][step]
        for term in terms:
            recalled = graph.op(
                "MatMul", term.value, recurrent_weights(columns.start, columns.stop)
            )
            total = graph.op("Add", total, recalled)
        return total

    state, ys = rest[: cell.state_parts], []  # each [1, batch, hidden]
    for step in range(steps):
        gates = Gates(graph, partial(project, step), Term(state[0], recurrent, False), biases)
        state = cell.step(graph, gates, state)
        ys.append(state[0])
    y = graph.op("Concat", *ys, axis=0) if steps > 1 else ys[0]
    return [graph.op("Unsqueeze", y, graph.constant([1])), *state]
