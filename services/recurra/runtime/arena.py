"""The recurrent state of all of a model's streams, a row a stream."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

State = NDArray[np.float32]  # [rows, state_size]

START_ROW = 0
"""Always holds the state at the start of a sequence."""


class Arena:
    """Reserved once, at the stream limit: growing would stall, and untouched pages are free."""

    def __init__(self, capacity: int, state_size: int) -> None:
        self.state_size = state_size
        self._rows = np.zeros((1 + capacity, state_size), np.float32)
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
        if not np.isfinite(state).all():
            raise FloatingPointError("the model's state is not finite")
        self._rows[rows] = state
