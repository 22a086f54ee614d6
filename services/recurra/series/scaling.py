"""Standardising rows of measurements into a network's input, with a mask for missing values."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recurra.core.errors import BadInput
from recurra.kinds.tensors import Spec

Doubles = NDArray[np.float64]

_MAX_DEVIATIONS = 1e9  # from the mean; the square of it is still finite in float32


def fit_scale(rows: ArrayLike, columns: Sequence[str]) -> tuple[list[float], list[float]]:
    """Return each column's mean and standard deviation, ignoring NaN. A constant's is 1."""
    values = np.asarray(rows)
    for name, known in zip(columns, np.isfinite(values).sum(0), strict=True):
        if known < 2:
            raise BadInput(f"column {name} has fewer than two values in the training part")
    if not np.nanmax(np.abs(values)) < 1e150:
        raise BadInput("the training values are too large to scale")
    return np.nanmean(values, 0).tolist(), [one or 1.0 for one in np.nanstd(values, 0).tolist()]


class Scaling:
    """Validates and standardises the rows that a model takes."""

    def __init__(
        self, columns: Sequence[str], mean: Sequence[float], scale: Sequence[float]
    ) -> None:
        self.columns, self.mean, self.scale = columns, np.array(mean), np.array(scale)

    def count(self, spec: Spec) -> int:
        """Return how many rows a tensor holds, or raise `BadInput` if it does not fit."""
        width = len(self.columns)
        fits = spec.shape[-1:] == (width,) or (width == 1 and len(spec.shape) < 2)
        if not (fits and len(spec.shape) <= 2 and spec.dtype in ("float32", "float64")):
            raise BadInput(
                f"{spec.name} is float32 or float64 of shape [rows, {width}], for "
                f"{', '.join(self.columns):.200}; not {spec.dtype} {list(spec.shape)}"
            )
        return math.prod(spec.shape) // width

    def scaled(self, rows: Doubles, required: slice = slice(0)) -> NDArray[np.float32]:
        """Return [rows, 2 * columns]: the standardised values, and then a mask of those present.

        A value that is not finite is missing, and becomes 0. It is refused in the `required`
        columns.
        """
        known = np.isfinite(rows)
        if not known[:, required].all():
            column = self.columns[required][int(known[:, required].all(0).argmin())]
            raise BadInput(f"column {column} is NaN or infinite, and the model has gaps=refuse")
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.where(known, (rows - self.mean) / self.scale, 0)
        if values.size and np.abs(values).max() > _MAX_DEVIATIONS:
            column = self.columns[int(np.abs(values).max(0).argmax())]
            raise BadInput(
                f"a value of column {column} is {_MAX_DEVIATIONS:g} deviations from its mean"
            )
        return np.concatenate([values, known], 1, dtype=np.float32)
