"""What the encoder made of each source under search, laid out as the decoder's attention reads it.

A source has one slot, whatever its beam. The slots in use are the first ones, so a step passes them
to the graph with no copy.
"""

import numpy as np

from recurra.runtime.session import Array

_LENGTH_STEP = 16  # a whole number of SIMD lanes, so that padding changes no sum
_PADDING = -1e9


class SourceMemory:
    def __init__(self, capacity: int, heads: int, head_width: int) -> None:
        self._shape = capacity, heads, head_width
        self._lengths: list[int] = []
        self._allocate(0)

    def append(self, keys: Array, values: Array) -> None:
        """Both are [length, heads, head_width]."""
        slot, length = len(self._lengths), len(keys)
        if length > self._padding.shape[3]:
            self._resize(length)
        self._lengths.append(length)
        self._keys[slot], self._values[slot], self._padding[slot] = 0, 0, _PADDING
        self._keys[slot, ..., :length] = keys.transpose(1, 2, 0)
        self._values[slot, :, :length] = values.transpose(1, 0, 2)
        self._padding[slot, ..., :length] = 0

    def remove(self, slot: int) -> None:
        """The last source takes this one's slot."""
        last, length = len(self._lengths) - 1, self._lengths.pop()
        if slot < last:
            self._lengths[slot] = length
            for array in (self._keys, self._values, self._padding):
                array[slot] = array[last]

    def feed(self, slots: slice) -> dict[str, Array]:
        if max(self._lengths) <= self._padding.shape[3] - _LENGTH_STEP:
            self._resize(max(self._lengths))
        arrays = {"keys": self._keys, "values": self._values, "padding": self._padding}
        return {name: array[slots] for name, array in arrays.items()}

    def _resize(self, length: int) -> None:
        keys, values, padding = self._keys, self._values, self._padding
        self._allocate(-(-length // _LENGTH_STEP) * _LENGTH_STEP)
        used, kept = len(self._lengths), min(padding.shape[3], self._padding.shape[3])
        self._keys[:used, ..., :kept] = keys[:used, ..., :kept]
        self._values[:used, :, :kept] = values[:used, :, :kept]
        self._padding[:used, ..., :kept] = padding[:used, ..., :kept]

    def _allocate(self, length: int) -> None:
        capacity, heads, head_width = self._shape
        self._keys = np.zeros((capacity, heads, head_width, length), np.float32)
        self._values = np.zeros((capacity, heads, length, head_width), np.float32)
        self._padding = np.full((capacity, 1, 1, length), _PADDING, np.float32)
