"""The whole pattern: `(batch, lengths) -> y`, for sequences that are complete."""

from collections.abc import Iterator, Sequence

import numpy as np

from recurra.runtime.rows import Stored, concatenate
from recurra.runtime.session import Array, Graph

# One run holds this many items at most, padding included, so that it works within the CPU's cache.
_RUN_ITEMS = 512
# Starting another run costs about as much as this much padding.
_RUN_PADDING = 32


class WholeRunner:
    """The graph gives `by_item` as [time, batch, ...], and `by_sequence` as [batch, ...]."""

    def __init__(
        self, graph: Graph, by_item: Sequence[str], by_sequence: Sequence[str] = ()
    ) -> None:
        self._graph, self._outputs, self._items = graph, [*by_item, *by_sequence], len(by_item)

    def run(self, x: Array, lengths: list[int]) -> list[Stored]:
        """`x` and the outputs by item hold the sequences end to end. None is empty."""
        sizes, count = np.array(lengths, np.int32), self._items
        if len(lengths) == 1:
            ys = self._graph.run(self._outputs, {"x": x[:, None], "lengths": sizes})
            return [y[:, 0] for y in ys[:count]] + ys[count:]

        starts = np.cumsum(sizes) - sizes
        runs, places, sequences = [], [], []
        for rows in _alike(lengths):
            time = np.arange(lengths[rows[0]])[:, None]
            real = time < sizes[rows]  # [time, batch]
            items = starts[rows] + time * real  # padding repeats a row's first item
            ys = self._graph.run(self._outputs, {"x": x[items], "lengths": sizes[rows]})
            runs.append([y[real] for y in ys[:count]] + ys[count:])
            places.append(items[real])
            sequences += rows
        by_item, by_sequence = np.argsort(np.concatenate(places)), np.argsort(sequences)
        joined = [concatenate(y) for y in zip(*runs, strict=True)]
        return [y[by_item] for y in joined[:count]] + [y[by_sequence] for y in joined[count:]]


def _alike(lengths: list[int]) -> Iterator[list[int]]:
    """Groups of sequences that are about equally long, each with its longest first."""
    rows: list[int] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if rows:
            longest = lengths[rows[0]]
            padding += longest - lengths[row]
            if padding > _RUN_PADDING or longest * (len(rows) + 1) > _RUN_ITEMS:
                yield rows
                rows, padding = [], 0
        rows.append(row)
    yield rows
