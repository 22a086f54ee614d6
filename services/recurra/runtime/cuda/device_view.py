"""Device views: arrays that stay on a device, and are indexed on the host.

Slicing, sorting or masking a view changes only its row numbers, and a graph with I/O binding
gathers the rows itself. So the engine's code is the same for a NumPy array and for a view, and only
row numbers are copied to the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from recurra.runtime.cuda.gather_scatter import GatherScatter

AnyArray = Any
"""A NumPy array or a `DeviceView`."""

_CHECKED_AT_ONCE = 2**18  # elements, so that the mask stays in cache


@dataclass(slots=True, eq=False)
class DeviceView:
    """Some rows of a table in device memory, in any order and shape."""

    gather_scatter: "GatherScatter"
    table: Any  # an `OrtValue`: [rows, width]
    numbers: NDArray[np.int64]  # the rows in view
    finite: NDArray[np.bool_]  # for each of `numbers`, whether its row has no NaN or infinity

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, key: Any) -> "DeviceView":
        return DeviceView(self.gather_scatter, self.table, self.numbers[key], self.finite[key])


def concatenate(parts: Sequence[AnyArray]) -> AnyArray:
    """Join arrays or views along their first axis."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if not isinstance(parts[0], DeviceView):
        return np.concatenate(parts)
    return reduce(parts[0].gather_scatter.join, parts)


def all_finite(values: AnyArray) -> bool:
    """Return whether there is no NaN or infinity, without reading from the device."""
    if isinstance(values, DeviceView):
        return bool(values.finite.all())
    if values.size <= _CHECKED_AT_ONCE:
        return bool(np.count_nonzero(np.isfinite(values)) == values.size)  # quicker than `all`
    flat, starts = values.reshape(-1), range(0, values.size, _CHECKED_AT_ONCE)
    return all(np.isfinite(flat[at : at + _CHECKED_AT_ONCE]).all() for at in starts)


def on_host(values: AnyArray) -> NDArray[Any]:
    """Return the values as a NumPy array, copying them from the device if needed."""
    return values.gather_scatter.fetch(values) if isinstance(values, DeviceView) else values
