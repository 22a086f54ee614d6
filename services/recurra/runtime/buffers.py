"""Reusing the memory of large arrays of state.

The C library maps a large allocation anew each time, and the kernel then faults in and zeroes every
page. For a batch of large state, that costs several times as much as the copy into it.
"""

import weakref
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_MAX_KEPT = 4


@dataclass(slots=True)
class _Buffer:
    memory: memoryview
    user: weakref.ref[NDArray[np.float32]] | None = None  # the base of every view of the memory


class BufferPool:
    """Lends arrays of rows, whose memory is used again once nothing refers to them.

    It keeps a few buffers, none larger than the largest batch, and frees them with its owner.
    """

    def __init__(self, width: int) -> None:
        self._width, self._buffers = width, list[_Buffer]()

    def take(self, rows: int) -> NDArray[np.float32]:
        """Return a float32 array of [rows, width], whose contents are undefined."""
        size = rows * self._width
        buffer = next((one for one in self._buffers if not one.user or one.user() is None), None)
        if buffer is None:
            buffer = _Buffer(np.empty(size, np.float32).data)
            if len(self._buffers) < _MAX_KEPT:
                self._buffers.append(buffer)
        elif len(buffer.memory) < size:
            buffer.memory = np.empty(size, np.float32).data
        flat = np.frombuffer(buffer.memory, np.float32, size)
        buffer.user = weakref.ref(flat)
        return flat.reshape(rows, self._width)
