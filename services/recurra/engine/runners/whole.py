"""The whole pattern: `(batch, lengths) -> y`, for sequences that are complete."""

from collections.abc import Iterator, Sequence

import numpy as np

from recurra.runtime.cuda.device_view import AnyArray, concatenate
from recurra.runtime.session import Array, Graph

# One run holds this many items at most, padding included, so that it works within the CPU's cache.
_RUN_ITEMS = 512
# Starting another run costs about as much as this much padding.
_RUN_PADDING = 32


class WholeRunner:
    """The graph gives `by_item` as [time, batch, ...], and `by_sequence` as [batch, ...]. One whose
    items are several times lighter than words may `scale` its runs up."""

    def __init__(
        self, graph: Graph, by_item: Sequence[str], by_sequence: Sequence[str] = (), scale: int = 1
    ) -> None:
        self._scale = scale
        self._graph, self._outputs, self._items = graph, [*by_item, *by_sequence], len(by_item)

    def run(self, x: Array, lengths: list[int], **more: Array) -> list[AnyArray]:
        """`x` and the outputs by item hold the sequences end to end. None is empty. Any `more`
        inputs have a row for each."""
        sizes, count = np.array(lengths, np.int32), self._items
        if len(lengths) == 1:
            ys = self._graph.run(self._outputs, {"x": x[:, None], "lengths": sizes, **more})
            return [y[:, 0] for y in ys[:count]] + ys[count:]

        starts = np.cumsum(sizes) - sizes
        runs, places, sequences = [], [], []
        for rows in _alike(lengths, self._scale):
            time = np.arange(lengths[rows[0]])[:, None]
            real = time < sizes[rows]  # [time, batch]
            items = starts[rows] + time * real  # padding repeats a row's first item
            feed = {name: values[rows] for name, values in more.items()}
            ys = self._graph.run(self._outputs, {"x": x[items], "lengths": sizes[rows], **feed})
            runs.append([y[real] for y in ys[:count]] + ys[count:])
            places.append(items[real])
            sequences += rows
        by_item, by_sequence = np.argsort(np.concatenate(places)), np.argsort(sequences)
        joined = [concatenate(y) for y in zip(*runs, strict=True)]
        return [y[by_item] for y in joined[:count]] + [y[by_sequence] for y in joined[count:]]


def _alike(lengths: list[int], scale: int) -> Iterator[list[int]]:
    """Groups of sequences that are about equally long, each with its longest first."""
    rows: list[int] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if rows:
            longest = lengths[rows[0]]
            padding += longest - lengths[row]
            if padding > scale * _RUN_PADDING or longest * (len(rows) + 1) > scale * _RUN_ITEMS:
                yield rows
                rows, padding = [], 0
        rows.append(row)
    yield rows
