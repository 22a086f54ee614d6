"""From logits to verdicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recurra.runtime.session import Array


def probabilities_of(logits: Array) -> Array:
    """Each row's probabilities."""
    if not np.isfinite(logits).all():
        raise FloatingPointError("the logits are not finite")
    weights = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float64)
    shares: Array = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return shares


def top_labels(shares: Array, labels: Sequence[str]) -> tuple[list[str], list[float]]:
    """Each row's label and its probability."""
    return list(map(labels.__getitem__, shares.argmax(1).tolist())), shares.max(1).tolist()


def verdict_fields(
    shares: Array, labels: Sequence[str], starts: Sequence[int], ends: Sequence[int]
) -> list[Sequence[Any]]:
    """A list for each field of `Verdict`."""
    every = [dict(zip(labels, row, strict=True)) for row in shares.tolist()]
    return [*top_labels(shares, labels), starts, ends, every, [()] * len(every)]
