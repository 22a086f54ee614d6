"""Sampling the next token of many texts at once. A row's choice depends on that row alone."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recurra.api.decoding import Decoding

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]

_BLOCK = 128
_MIN_TEMPERATURE = 1e-6  # below it, only the likeliest token can be drawn


def uniform(seeds: Sequence[int], positions: Sequence[int]) -> NDArray[np.float64]:
    """Return a random draw in [0, 1) that is a pure function of each seed and position.

    The generator is SplitMix64, started from the mixed seed.
    """
    steps = (np.array(positions, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (_mixed(_mixed(np.array(seeds, np.uint64)) + steps) >> np.uint64(11)) * 2.0**-53


def _mixed(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply SplitMix64's mixing function."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)


def choose(scores: Floats, settings: Sequence[Decoding], draws: NDArray[np.float64]) -> Ids:
    """Sample one id for each row, under that row's temperature, top-k and top-p.

    `scores` are log-probabilities, [rows, ids], with one above -80 in each row. `draws` are uniform
    in [0, 1).
    """
    if tempered := [row for row, one in enumerate(settings) if one.temperature != 1]:
        rows = tempered if len(tempered) < len(scores) else slice(None)
        scores, changed = scores.copy(), scores[rows]
        changed = changed - changed.max(1, keepdims=True)
        temperatures = [[max(settings[row].temperature, _MIN_TEMPERATURE)] for row in tempered]
        changed /= np.array(temperatures, np.float32)
        scores[rows] = changed
    weights = np.exp(scores)
    for row, one in enumerate(settings):
        if one.top_k or one.top_p < 1:
            weights[row] *= weights[row] >= _least_kept(weights[row], one)
    return _sample(weights, draws)


def _least_kept(weights: Floats, settings: Decoding) -> np.float32:
    """Return the smallest weight that top-k and top-p keep. Ties with it are kept too."""
    if 0 < settings.top_k < len(weights):
        weights = np.partition(weights, -settings.top_k)[-settings.top_k :]
    if settings.top_p == 1:
        return np.float32(weights.min())
    # The tokens below this floor hold too little between them to be needed.
    total = weights.sum()
    floor = min(weights.max(), total * (1 - settings.top_p) / len(weights))
    ranked = np.sort(weights[weights >= floor])[::-1]
    least: np.float32 = ranked[ranked[:-1].cumsum().searchsorted(total * settings.top_p)]
    return least


def _sample(weights: Floats, draws: NDArray[np.float64]) -> Ids:
    """Sample a block of ids and then an id in it, since a running sum over a whole row is slow."""
    rows, size = np.arange(len(weights)), weights.shape[1]
    block, within = _invert_cdf(np.add.reduceat(weights, np.arange(0, size, _BLOCK), 1), draws)
    ids = block[:, None] * _BLOCK + np.arange(_BLOCK)
    offset, _ = _invert_cdf(
        weights[rows[:, None], np.minimum(ids, size - 1)] * (ids < size), within
    )
    return block * _BLOCK + offset


def _invert_cdf(weights: Floats, draws: NDArray[np.float64]) -> tuple[Ids, NDArray[np.float64]]:
    """Return the index that each row's draw falls on, and how far into that entry it falls."""
    totals, rows = weights.cumsum(1, np.float64), np.arange(len(weights))
    points = np.clip(draws, 0, 1 - 1e-12) * totals[:, -1]
    indices = (totals <= points[:, None]).sum(1)
    return indices, 1 - (totals[rows, indices] - points) / weights[rows, indices]
