"""Turns a classifier's logits into probabilities and verdicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from recurra.runtime.session import Array


def softmax(logits: Array, dtype: DTypeLike | None = None) -> Array:
    """Return the softmax of each row, computed in `dtype` or else in that of the logits."""
    weights = np.exp(logits - logits.max(1, keepdims=True), dtype=dtype)
    probabilities: Array = weights / weights.sum(1, keepdims=True)
    return probabilities


def probabilities_of(logits: Array) -> Array:
    """Return the softmax of each row. Raises `FloatingPointError` unless all logits are finite."""
    if not np.isfinite(logits).all():
        raise FloatingPointError("the logits are not finite")
    return softmax(logits, np.float64).astype(np.float32)


def top_labels(probabilities: Array, labels: Sequence[str]) -> tuple[list[str], list[float]]:
    """Return each row's likeliest label, and its probability."""
    best = list(map(labels.__getitem__, probabilities.argmax(1).tolist()))
    return best, probabilities.max(1).tolist()


def verdict_fields(
    probabilities: Array, labels: Sequence[str], starts: Sequence[int], ends: Sequence[int]
) -> list[Sequence[Any]]:
    """Return a verdict for each row of `probabilities`, as a column for each field of `Verdict`."""
    by_label = [dict(zip(labels, row, strict=True)) for row in probabilities.tolist()]
    return [*top_labels(probabilities, labels), starts, ends, by_label, [()] * len(by_label)]
