"""Runs a graph whose state is large on windows of input, moving that state at least cost.

The graph is `(x0, state) -> (y0, next_state)` with the batch first, as `optimize/passes.py`
describes. A Zipformer has over a megabyte of state a stream, so a batch runs in parts that fit the
CPU's cache, through buffers that are kept from step to step.
"""

from collections.abc import Sequence

import numpy as np

from recurra.runtime.arena import Arena, State
from recurra.runtime.buffers import BufferPool
from recurra.runtime.cuda.device_view import concatenate
from recurra.runtime.session import Array, Graph

_PART_STATE_BYTES = 48 * 2**20


class WindowRunner:
    """Runs each stream's windows in order, and the streams side by side."""

    def __init__(self, graph: Graph, x: str = "x0", y: str = "y0") -> None:
        self._graph, self._x, self._y = graph, x, y
        self.state_size: int = graph.input_shapes["state"][1]
        self._part_streams = max(1, _PART_STATE_BYTES // (4 * self.state_size))
        self._pool = BufferPool(self.state_size)

    def run(
        self, arena: Arena, rows: Sequence[int], x: Array, counts: Sequence[int]
    ) -> tuple[Array, State]:
        """Return the output of every window, and each sequence's last state.

        Sequence n starts from `rows[n]` of the arena, which may be `START_ROW`, and has `counts[n]`
        windows, at least one. `x` and the output hold the windows end to end: [sum(counts), ...].
        The arena is only read.
        """
        sizes = np.array(counts)
        starts, ys, order = np.cumsum(sizes) - sizes, [], []
        on_device = self._graph.device.io_binding
        state = arena.gather(rows) if on_device else self._pool.take(len(rows))
        for number in range(max(counts)):
            active = np.flatnonzero(sizes > number)
            order.append(starts[active] + number)
            if on_device:
                feed = {self._x: x[order[-1]], "state": state[active]}
                y, after = self._graph.run([self._y, "next_state"], feed)
                latest = np.arange(len(rows))
                latest[active] = len(rows) + np.arange(len(active))
                state = concatenate([state, after])[latest]
                ys.append(y)
                continue
            for part in np.array_split(active, -(-len(active) // self._part_streams)):
                if number:
                    before = state.take(part, 0, self._pool.take(len(part)), "clip")
                else:
                    before = arena.gather(rows[part[0] : part[-1] + 1])
                ys.append(self._run_part(x[starts[part] + number], before, state, part))
                del before  # so that the next part has its memory
        return np.concatenate(ys)[np.argsort(np.concatenate(order))], state

    def _run_part(self, x: Array, before: Array, state: Array, part: Array) -> Array:
        """Run one window of some sequences, and write their next state to `state[part]`."""
        adjacent = part[-1] - part[0] < len(part)
        after = state[part[0] : part[-1] + 1] if adjacent else self._pool.take(len(part))
        feed = {self._x: x, "state": before}
        (y,) = self._graph.run_into([self._y], feed, {"next_state": after})
        if not adjacent:
            state[part] = after
        return y
