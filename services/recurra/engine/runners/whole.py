"""Runs a whole-sequence graph, `(x, lengths) -> y`, on complete sequences."""

from collections.abc import Iterator, Sequence

import numpy as np

from recurra.runtime.cuda.device_view import AnyArray, concatenate
from recurra.runtime.session import Array, Graph

# One run holds this many items at most, padding included, so that it works within the CPU's cache.
_RUN_ITEMS = 512
# Starting another run costs about as much as this much padding.
_RUN_PADDING = 32


class WholeRunner:
    """Runs a ragged batch in buckets of similar length, so that little is padded.

    The graph's outputs named in `by_item` are [time, batch, ...], and those in `by_sequence` are
    [batch, ...]. `scale` enlarges the buckets, for items that are several times cheaper than words.
    """

    def __init__(
        self, graph: Graph, by_item: Sequence[str], by_sequence: Sequence[str] = (), scale: int = 1
    ) -> None:
        self._graph, self._outputs, self._scale = graph, [*by_item, *by_sequence], scale
        self._per_item_outputs = len(by_item)

    def run(self, x: Array, lengths: list[int], **more: Array) -> list[AnyArray]:
        """Return the outputs by item, followed by the outputs by sequence.

        `x` and the outputs by item hold the sequences end to end, and no sequence is empty. Any
        `more` inputs have a row for each sequence.
        """
        sizes, count = np.array(lengths, np.int32), self._per_item_outputs
        if len(lengths) == 1:
            ys = self._graph.run(self._outputs, {"x": x[:, None], "lengths": sizes, **more})
            return [y[:, 0] for y in ys[:count]] + ys[count:]

        starts = np.cumsum(sizes) - sizes
        runs, indices, sequences = [], [], []
        for rows in _length_buckets(lengths, self._scale):
            time = np.arange(lengths[rows[0]])[:, None]
            real = time < sizes[rows]  # [time, batch]
            items = starts[rows] + time * real  # padding repeats a row's first item
            feed = {name: values[rows] for name, values in more.items()}
            ys = self._graph.run(self._outputs, {"x": x[items], "lengths": sizes[rows], **feed})
            runs.append([y[real] for y in ys[:count]] + ys[count:])
            indices.append(items[real])
            sequences += rows
        by_item, by_sequence = np.argsort(np.concatenate(indices)), np.argsort(sequences)
        joined = [concatenate(y) for y in zip(*runs, strict=True)]
        return [y[by_item] for y in joined[:count]] + [y[by_sequence] for y in joined[count:]]


def _length_buckets(lengths: list[int], scale: int) -> Iterator[list[int]]:
    """Group the indices of sequences that are about equally long, each group longest first."""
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
