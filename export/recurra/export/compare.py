"""How far apart two outputs are."""

import numpy as np

from recurra.runtime.session import Array


def gap(got: Array, want: Array) -> float:
    """For floats, as a share of the largest value, or of 1. For others, the share that differ."""
    if got.shape != want.shape:
        return np.inf
    if not want.size:
        return 0.0
    if want.dtype.kind != "f":
        return float(np.mean(got != want))
    return float(np.abs(got - want).max() / max(1, np.abs(want).max()))
