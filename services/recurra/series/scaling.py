"""Between a stream's tensors of measurements and the scaled rows that a network takes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recurra.core.errors import BadInput
from recurra.kinds.tensors import Spec
from recurra.series.tables import Row

Doubles = NDArray[np.float64]

_FURTHEST = 1e9  # standard deviations from the mean; a square of it is still finite


def fit_scale(rows: Sequence[Row], columns: Sequence[str]) -> tuple[list[float], list[float]]:
    """Each column's mean and standard deviation."""
    values = np.array(rows)
    for name, known in zip(columns, np.isfinite(values).sum(0), strict=True):
        if known < 2:
            raise BadInput(
                f"column {name} has fewer than two values in the part that is trained on"
            )
    if not np.nanmax(np.abs(values)) < 1e150:
        raise BadInput("the training values are too large to scale")
    return np.nanmean(values, 0).tolist(), [one or 1.0 for one in np.nanstd(values, 0).tolist()]


class Scaling:
    def __init__(
        self, columns: Sequence[str], mean: Sequence[float], scale: Sequence[float]
    ) -> None:
        self.columns, self.mean, self.scale = columns, np.array(mean), np.array(scale)

    def count(self, spec: Spec) -> int:
        """How many rows a tensor holds."""
        width = len(self.columns)
        fits = spec.shape[-1:] == (width,) or (width == 1 and len(spec.shape) < 2)
        if not (fits and len(spec.shape) <= 2 and spec.dtype in ("float32", "float64")):
            raise BadInput(
                f"{spec.name} is float32 or float64 of shape [rows, {width}], for "
                f"{', '.join(self.columns):.200}; not {spec.dtype} {list(spec.shape)}"
            )
        return math.prod(spec.shape) // width

    def scaled(self, rows: Doubles, required: slice = slice(0)) -> NDArray[np.float32]:
        """[rows, 2 * columns]: each value, or 0 where it is not finite, and then 1 where it is."""
        known = np.isfinite(rows)
        if not known[:, required].all():
            column = self.columns[required][int(known[:, required].all(0).argmin())]
            raise BadInput(f"column {column} is NaN or infinite, and the model has gaps=refuse")
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.where(known, (rows - self.mean) / self.scale, 0)
        if values.size and np.abs(values).max() > _FURTHEST:
            column = self.columns[int(np.abs(values).max(0).argmax())]
            raise BadInput(f"a value of column {column} is {_FURTHEST:g} deviations from its mean")
        return np.concatenate([values, known], 1, dtype=np.float32)
