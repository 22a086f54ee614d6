"""Arrays that stay on a device, and are indexed on the host.

`DeviceView` is a table in device memory with an array of row numbers. Indexing it
changes only those numbers, and a bound graph gathers the rows itself. So the engine's code is the
same for a NumPy array and for `DeviceView`, and only numbers cross to the device.
"""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from recurra.runtime.cuda.gather_scatter import GatherScatter

AnyArray = Any
"""A NumPy array or `DeviceView`."""


class DeviceView:
    __slots__ = ("finite", "gather_scatter", "numbers", "table")

    def __init__(
        self,
        gather_scatter: "GatherScatter",
        table: Any,
        numbers: NDArray[np.int64],
        finite: NDArray[np.bool_],
    ) -> None:
        # `finite` has the shape of `numbers`, and says which of those rows hold no NaN or infinity.
        self.gather_scatter, self.table, self.numbers, self.finite = (
            gather_scatter,
            table,
            numbers,
            finite,
        )

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, key: Any) -> "DeviceView":
        return DeviceView(self.gather_scatter, self.table, self.numbers[key], self.finite[key])


def concatenate(parts: Sequence[AnyArray]) -> AnyArray:
    parts = [part for part in parts if len(part)] or parts[:1]
    if not isinstance(parts[0], DeviceView):
        return np.concatenate(parts)
    return reduce(parts[0].gather_scatter.join, parts)


def all_finite(values: AnyArray) -> bool:
    return bool((values.finite if isinstance(values, DeviceView) else np.isfinite(values)).all())


def on_host(values: AnyArray) -> NDArray[Any]:
    return values.gather_scatter.fetch(values) if isinstance(values, DeviceView) else values
