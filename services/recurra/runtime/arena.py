"""The recurrent state of all of a model's streams, a row a stream."""

import mmap
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recurra.core.errors import ServerFull
from recurra.runtime.cuda.device_view import AnyArray, DeviceView, all_finite
from recurra.runtime.cuda.gather_scatter import gather_scatter_for
from recurra.runtime.device import Device

State = AnyArray  # float32 [rows, state_size]

START_ROW = 0
"""Always holds the state at the start of a sequence."""

_FIRST_DEVICE_ROWS = 1024
_WORKING_BYTES = 256 * 2**20  # left free on a device, for the batches of the streams that it has


class Arena:
    """Reserved once, at the stream limit: growing would stall, and untouched pages are free."""

    def __init__(self, capacity: int, state_size: int) -> None:
        self.state_size = state_size
        # Or the system would refuse a wide model's table for being larger than its memory.
        flags = mmap.MAP_PRIVATE | getattr(
            mmap, "MAP_NORESERVE", 0x4000 * (sys.platform == "linux")
        )
        memory = mmap.mmap(-1, 4 * (1 + capacity) * state_size or 4, flags)
        table = np.frombuffer(memory, np.float32, (1 + capacity) * state_size)
        self._rows = table.reshape(1 + capacity, state_size)
        self._free: list[int] = []
        self._used = 0

    @property
    def in_use(self) -> int:
        return self._used - len(self._free)

    def allocate(self) -> int:
        """A row in the starting state. Admission keeps the count within the capacity."""
        if not self._free:
            self._used += 1
            return self._used
        row = self._free.pop()
        self._rows[row] = 0
        return row

    def release(self, row: int) -> None:
        self._free.append(row)

    def gather(self, rows: Sequence[int] | NDArray[np.int64]) -> State:
        return self._rows.take(rows, 0)

    def commit(self, rows: Sequence[int], state: State) -> None:
        """Store all of `state` or, if any of it is not finite, none."""
        if not all_finite(state):
            raise FloatingPointError("the model's state is not finite")
        self._store(rows, state)

    def _store(self, rows: Sequence[int], state: State) -> None:
        self._rows[rows] = state


class DeviceArena(Arena):
    """A device has no free untouched pages, but copies quickly. So this one grows as it fills."""

    def __init__(self, capacity: int, state_size: int, device: Device) -> None:
        super().__init__(0, state_size)
        self._gather_scatter, self._most = gather_scatter_for(device), 1 + capacity
        # The row that holds each one's state: START_ROW until it is first written.
        self._source = np.zeros(self._most, np.int64)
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
        return DeviceView(
            self._gather_scatter, self._table, self._source[rows], np.ones(len(rows), bool)
        )

    def _store(self, rows: Sequence[int], state: State) -> None:
        if rows:
            self._gather_scatter.scatter(self._table, rows, state)
            self._source[rows] = rows

    def _grow(self, more: int) -> None:
        size = min(self._size + more, self._most)
        self._table = self._gather_scatter.grown(self._table, size, self.state_size, _WORKING_BYTES)
        self._size = size


def arena_on(device: Device, capacity: int, state_size: int) -> Arena:
    bound = device.io_binding and state_size
    return DeviceArena(capacity, state_size, device) if bound else Arena(capacity, state_size)
