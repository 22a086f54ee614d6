"""The step pattern: `(x, state) -> (y, state)`, for sequences of unequal length in one batch."""

from collections.abc import Sequence

import numpy as np

from recurra.runtime.arena import State
from recurra.runtime.cuda.device_view import concatenate
from recurra.runtime.session import Array, Graph


class StepRunner:
    def __init__(self, graph: Graph, outputs: Sequence[str]) -> None:
        self._graph, self._outputs = graph, [*outputs, "next_state"]
        self.state_size: int = graph.input_shapes["state"][1]

    def run(self, x: Array, lengths: list[int], state: State) -> tuple[list[Array], State]:
        """The outputs of every step, and each sequence's last state.

        `x` and the outputs hold the sequences end to end: [sum(lengths), ...]. None is empty.
        """
        if len(x) == len(lengths):
            *ys, state = self._graph.run(self._outputs, {"x": x[None], "state": state})
            return [y[0] for y in ys], state

        # Longest first, so that the batch shrinks from its end and nothing is padded.
        sizes = np.array(lengths)
        order = np.argsort(-sizes, kind="stable")
        alive = np.arange(max(lengths))[:, None] < sizes[order]  # [time, batch]
        starts = (np.cumsum(sizes) - sizes)[order]
        by_time = (starts + np.arange(len(alive))[:, None])[alive]
        counts = alive.sum(1).tolist()
        x, ended, state = x[by_time][None], [], state[order]
        steps, at = [], 0
        for count, going_on in zip(counts, [*counts[1:], 0], strict=True):
            feed = {"x": x[:, at : at + count], "state": state[:count]}
            *ys, state = self._graph.run(self._outputs, feed)
            steps.append(ys)
            at += count
            if going_on < count:
                ended.append(state[going_on:])
        by_sequence, last = np.argsort(by_time), concatenate(ended[::-1])[np.argsort(order)]
        return [np.concatenate(y, 1)[0, by_sequence] for y in zip(*steps, strict=True)], last
