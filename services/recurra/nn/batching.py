"""Splits an epoch's examples into batches."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
FEWEST_BATCHES = 24  # a small file gets smaller batches, or it would barely train


def length_buckets(
    lengths: NDArray[np.int64], batch_items: int, rng: np.random.Generator
) -> list[NDArray[np.int64]]:
    """Group examples of similar length into batches, and return their indices in random order.

    A batch holds about `batch_items` items, padding included.
    """
    batch_items = min(batch_items, int(lengths.sum()) // FEWEST_BATCHES)
    # The jitter gives an example other batch mates in each epoch.
    order = np.argsort(lengths * rng.uniform(0.9, 1.1, len(lengths)))
    cuts, start, longest = [], 0, 0
    for position, length in enumerate(lengths[order].tolist()):
        longest = max(longest, length)
        if position > start and longest * (position - start + 1) > batch_items:
            cuts.append(position)
            start, longest = position, length
    batches = np.split(order, cuts)
    return [batches[index] for index in rng.permutation(len(batches))]


def shuffled_batches(
    examples: Sequence[T], sizes: Sequence[int], batch_items: int, rng: np.random.Generator
) -> list[list[T]]:
    """Shuffle examples that need no padding into batches of about `batch_items` items."""
    order = rng.permutation(len(examples))
    count = min(max(FEWEST_BATCHES, round(sum(sizes) / batch_items)), len(examples))
    return [[examples[row] for row in rows] for rows in np.array_split(order, count)]
