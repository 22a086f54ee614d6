"""Runs a step graph, `(x, state) -> (y, next_state)`, on sequences of unequal length."""

from collections.abc import Sequence

import numpy as np

from recurra.runtime.arena import State
from recurra.runtime.cuda.device_view import concatenate
from recurra.runtime.session import Array, Graph


class StepRunner:
    """Runs a ragged batch one time step after another, with no padding."""

    def __init__(self, graph: Graph, outputs: Sequence[str]) -> None:
        self._graph, self._outputs = graph, [*outputs, "next_state"]
        self.state_size: int = graph.input_shapes["state"][1]

    def run(self, x: Array, lengths: list[int], state: State) -> tuple[list[Array], State]:
        """Return the outputs of every time step, and each sequence's last state.

        `x` and the outputs hold the sequences end to end: [sum(lengths), ...]. No sequence is
        empty.
        """
        if len(x) == len(lengths):
            *ys, state = self._graph.run(self._outputs, {"x": x[None], "state": state})
            return [y[0] for y in ys], state

        # Longest first, so that the batch shrinks from its end and nothing is padded.
        sizes = np.array(lengths)
        order = np.argsort(-sizes, kind="stable")
        active = np.arange(max(lengths))[:, None] < sizes[order]  # [time, batch]
        starts = (np.cumsum(sizes) - sizes)[order]
        by_time = (starts + np.arange(len(active))[:, None])[active]
        counts = active.sum(1).tolist()
        x, ended, state = x[by_time][None], [], state[order]
        steps, at = [], 0
        for count, next_count in zip(counts, [*counts[1:], 0], strict=True):
            feed = {"x": x[:, at : at + count], "state": state[:count]}
            *ys, state = self._graph.run(self._outputs, feed)
            steps.append(ys)
            at += count
            if next_count < count:
                ended.append(state[next_count:])
        by_sequence, last = np.argsort(by_time), concatenate(ended[::-1])[np.argsort(order)]
        return [np.concatenate(y, 1)[0, by_sequence] for y in zip(*steps, strict=True)], last
