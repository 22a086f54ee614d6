"""Arrays that stay on a device, and are indexed on the host.

`Rows` is a table in device memory with an array of row numbers. Slicing, sorting or masking it
changes only those numbers, and a bound graph gathers the rows itself. So the engine's code is the
same for a NumPy array and for `Rows`, and only numbers cross to the device.
"""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from recurra.runtime.cuda.gather_scatter import Mover

Stored = Any
"""A NumPy array or `Rows`."""


class Rows:
    __slots__ = ("finite", "mover", "numbers", "table")

    def __init__(
        self, mover: "Mover", table: Any, numbers: NDArray[np.int64], finite: NDArray[np.bool_]
    ) -> None:
        # `finite` has the shape of `numbers`, and says which of those rows hold no NaN or infinity.
        self.mover, self.table, self.numbers, self.finite = mover, table, numbers, finite

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, key: Any) -> "Rows":
        return Rows(self.mover, self.table, self.numbers[key], self.finite[key])


def concatenate(parts: Sequence[Stored]) -> Stored:
    parts = [part for part in parts if len(part)] or parts[:1]
    if not isinstance(parts[0], Rows):
        return np.concatenate(parts)
    return reduce(parts[0].mover.join, parts)


def all_finite(values: Stored) -> bool:
    return bool((values.finite if isinstance(values, Rows) else np.isfinite(values)).all())


def on_host(values: Stored) -> NDArray[Any]:
    return values.mover.fetch(values) if isinstance(values, Rows) else values
