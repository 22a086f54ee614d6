"""The state arena: one table with the recurrent state of all of a model's streams, a row each."""

import math
import mmap
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recurra.core.errors import ServerFull
from recurra.runtime.buffers import BufferPool
from recurra.runtime.cuda.device_view import AnyArray, DeviceView, all_finite
from recurra.runtime.cuda.gather_scatter import gather_scatter_for
from recurra.runtime.device import Device

State = AnyArray  # float32 [rows, state_size]

START_ROW = 0
"""The row that always holds the initial state, which is all zeros."""

_FEWEST_POOLED_FLOATS = 2**20  # the C library itself reuses the memory of a smaller batch
_FIRST_DEVICE_ROWS = 1024
_WORKING_BYTES = 256 * 2**20  # left free on a device, for the batches of the streams that it has


class Arena:
    """An arena in host memory.

    It is reserved once, at the stream limit: growing would stall, and untouched pages cost nothing.
    """

    def __init__(self, capacity: int, state_size: int) -> None:
        self.state_size = state_size
        # Without MAP_NORESERVE, the system would refuse a table that is larger than its memory.
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 * (sys.platform == "linux"))
        shape = 1 + capacity, state_size
        memory = mmap.mmap(-1, 4 * math.prod(shape) or 4, mmap.MAP_PRIVATE | no_reserve)
        self._rows: NDArray[np.float32] = np.ndarray(shape, np.float32, memory)
        self._pool = BufferPool(state_size)
        self._free: list[int] = []
        self._used = 0  # the highest row ever allocated

    @property
    def in_use(self) -> int:
        """The number of allocated rows, which is the number of the model's open streams."""
        return self._used - len(self._free)

    def allocate(self) -> int:
        """Return a row in the initial state. Admission control keeps the count within capacity."""
        if not self._free:
            self._used += 1
            return self._used
        row = self._free.pop()
        self._rows[row] = 0
        return row

    def release(self, row: int) -> None:
        """Free a row for reuse."""
        self._free.append(row)

    def gather(self, rows: Sequence[int] | NDArray[np.int64]) -> State:
        """Return the state in `rows`, as [rows, state_size]. Only `commit` changes the arena."""
        if len(rows) * self.state_size < _FEWEST_POOLED_FLOATS:
            return self._rows.take(rows, 0)
        # The default mode would copy through a temporary array.
        return self._rows.take(rows, 0, self._pool.take(len(rows)), "clip")

    def commit(self, rows: Sequence[int], state: State) -> None:
        """Write `state` to `rows`. If any of it is NaN or infinite, raise and write nothing."""
        if not all_finite(state):
            raise FloatingPointError("the model's state is not finite")
        self._store(rows, state)

    def _store(self, rows: Sequence[int], state: State) -> None:
        self._rows[rows] = state


class DeviceArena(Arena):
    """An arena in device memory.

    It grows as it fills, since a device charges for untouched pages but copies quickly.
    """

    def __init__(self, capacity: int, state_size: int, device: Device) -> None:
        super().__init__(0, state_size)
        self._gather_scatter, self._max_rows = gather_scatter_for(device), 1 + capacity
        # Where to read each row from: START_ROW until it is first written, which saves zeroing it.
        self._source = np.zeros(self._max_rows, np.int64)
        self._table, self._size = self._rows, 1
        self._grow(_FIRST_DEVICE_ROWS)

    def allocate(self) -> int:
        if self._free:
            row = self._free.pop()
            self._source[row] = START_ROW
            return row
        if self._used + 1 == self._size:
            try:
                self._grow(self._size)
            except ServerFull:
                self._grow(_FIRST_DEVICE_ROWS)
        return super().allocate()

    def gather(self, rows: Sequence[int] | NDArray[np.int64]) -> State:
        finite = np.ones(len(rows), bool)
        return DeviceView(self._gather_scatter, self._table, self._source[rows], finite)

    def _store(self, rows: Sequence[int], state: State) -> None:
        if rows:
            self._gather_scatter.scatter(self._table, rows, state)
            self._source[rows] = rows

    def _grow(self, more: int) -> None:
        size = min(self._size + more, self._max_rows)
        self._table = self._gather_scatter.grown(self._table, size, self.state_size, _WORKING_BYTES)
        self._size = size


def arena_on(device: Device, capacity: int, state_size: int) -> Arena:
    """Create the kind of arena that suits `device`."""
    if device.io_binding and state_size:
        return DeviceArena(capacity, state_size, device)
    return Arena(capacity, state_size)
