"""Measuring the difference between two outputs."""

import numpy as np

from recurra.runtime.session import Array


def gap(got: Array, want: Array) -> float:
    """Return the error of `got`, which is infinite if the shapes differ.

    For floats it is the largest difference over the largest wanted magnitude, or over 1 if that is
    more. For other types it is the fraction of elements that differ.
    """
    if got.shape != want.shape:
        return np.inf
    if not want.size:
        return 0.0
    if want.dtype.kind != "f":
        return float(np.mean(got != want))
    return float(np.abs(got - want).max() / max(1, np.abs(want).max()))
