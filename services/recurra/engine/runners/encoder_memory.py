"""Encoder memory: the attention keys and values of each source that is being decoded.

A source has one slot, which all of its hypotheses read. The slots in use are the first ones.
"""

from itertools import accumulate, pairwise

import numpy as np

from recurra.runtime.cuda.device_view import AnyArray, concatenate
from recurra.runtime.session import Array

_LENGTH_STEP = 16  # a whole number of SIMD lanes, so that padding changes no sum
_PADDING = -1e9  # added to the attention scores of padded positions


class SourceMemory:
    """Encoder memory on the host, kept padded so that a step passes it on with no copy."""

    def __init__(self, capacity: int, heads: int, head_width: int) -> None:
        self._shape = capacity, heads, head_width
        self._lengths: list[int] = []
        self._allocate(0)

    def extend(self, lengths: list[int], keys: Array, values: Array) -> None:
        """Add sources. `keys` and `values` are [sum(lengths), heads, head_width]."""
        used = len(self._lengths)
        if max(lengths) > self._padding.shape[3]:
            self._resize(max(lengths))
        for slot, (end, length) in enumerate(zip(accumulate(lengths), lengths, strict=True), used):
            self._keys[slot], self._values[slot], self._padding[slot] = 0, 0, _PADDING
            self._keys[slot, ..., :length] = keys[end - length : end].transpose(1, 2, 0)
            self._values[slot, :, :length] = values[end - length : end].transpose(1, 0, 2)
            self._padding[slot, ..., :length] = 0
        self._lengths += lengths

    def remove(self, slot: int) -> None:
        """Remove a source. The last source takes its slot."""
        last, length = len(self._lengths) - 1, self._lengths.pop()
        if slot < last:
            self._lengths[slot] = length
            for array in (self._keys, self._values, self._padding):
                array[slot] = array[last]

    def feed(self, slots: slice) -> dict[str, Array]:
        """Return the decoder's inputs for `slots`, first dropping any needless padding."""
        if max(self._lengths) <= self._padding.shape[3] - _LENGTH_STEP:
            self._resize(max(self._lengths))
        arrays = {"keys": self._keys, "values": self._values, "padding": self._padding}
        return {name: array[slots] for name, array in arrays.items()}

    def _resize(self, length: int) -> None:
        """Reallocate for sources of up to `length`, keeping the contents."""
        keys, values, padding = self._keys, self._values, self._padding
        self._allocate(_padded(length))
        used, kept = len(self._lengths), min(padding.shape[3], self._padding.shape[3])
        self._keys[:used, ..., :kept] = keys[:used, ..., :kept]
        self._values[:used, :, :kept] = values[:used, :, :kept]
        self._padding[:used, ..., :kept] = padding[:used, ..., :kept]

    def _allocate(self, length: int) -> None:
        capacity, heads, head_width = self._shape
        self._keys = np.zeros((capacity, heads, head_width, length), np.float32)
        self._values = np.zeros((capacity, heads, length, head_width), np.float32)
        self._padding = np.full((capacity, 1, 1, length), _PADDING, np.float32)


class DeviceMemory:
    """Encoder memory on a device, with the methods of `SourceMemory`.

    The sources lie end to end, and the graph gathers and pads each slot's positions.
    """

    def __init__(self) -> None:
        self._tables: list[AnyArray] = [(), ()]  # keys and values
        self._spans: list[range] = []

    def extend(self, lengths: list[int], keys: AnyArray, values: AnyArray) -> None:
        kept = np.array([position for span in self._spans for position in span], np.int64)
        self._tables = [
            concatenate([old[kept], new]) if self._spans else new
            for old, new in zip(self._tables, (keys, values), strict=True)
        ]
        edges = accumulate([*map(len, self._spans), *lengths], initial=0)
        self._spans = [range(start, end) for start, end in pairwise(edges)]

    def remove(self, slot: int) -> None:
        self._spans[slot] = self._spans[-1]
        self._spans.pop()

    def feed(self, slots: slice) -> dict[str, AnyArray]:
        starts, lengths = np.array([(span.start, len(span)) for span in self._spans[slots]]).T
        offsets = np.arange(_padded(lengths.max()))
        real = offsets < lengths[:, None]
        positions = starts[:, None] + offsets * real  # padding repeats a source's own first
        keys, values = (table[positions] for table in self._tables)
        padding = np.where(real, 0, _PADDING).astype(np.float32)[:, None, None]
        return {"keys": keys, "values": values, "padding": padding}


def _padded(length: int) -> int:
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP
