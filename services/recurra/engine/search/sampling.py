"""Sampling the next token of many texts at once. A row's choice depends on that row alone."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recurra.api.decoding import Decoding

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]

_BLOCK = 128
_COLDEST = 1e-6  # below it, only the likeliest token has any chance


def uniform(seeds: Sequence[int], positions: Sequence[int]) -> NDArray[np.float64]:
    """A number in [0, 1) for each seed and position: SplitMix64, started from the mixed seed."""
    steps = (np.array(positions, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (_mixed(_mixed(np.array(seeds, np.uint64)) + steps) >> np.uint64(11)) * 2.0**-53


def _mixed(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)


def choose(scores: Floats, settings: Sequence[Decoding], chances: NDArray[np.float64]) -> Ids:
    """`scores` are log-probabilities: [rows, ids], with one above -80 in each row. Each of
    `chances` is uniform in [0, 1)."""
    if tempered := [row for row, one in enumerate(settings) if one.temperature != 1]:
        rows = tempered if len(tempered) < len(scores) else slice(None)
        scores, changed = scores.copy(), scores[rows]
        changed = changed - changed.max(1, keepdims=True)
        changed /= np.array(
            [[max(settings[row].temperature, _COLDEST)] for row in tempered], np.float32
        )
        scores[rows] = changed
    weights = np.exp(scores)
    narrowed = [row for row, one in enumerate(settings) if one.top_k or one.top_p < 1]
    for row in narrowed:
        weights[row] *= weights[row] >= _least_kept(weights[row], settings[row])
    return _draw(weights, chances)


def _least_kept(weights: Floats, settings: Decoding) -> np.float32:
    """Tokens that tie with the last one are kept too."""
    if 0 < settings.top_k < len(weights):
        weights = np.partition(weights, -settings.top_k)[-settings.top_k :]
    if settings.top_p == 1:
        return np.float32(weights.min())
    # The tokens below this floor hold too little between them to be needed.
    total = weights.sum()
    ranked = np.sort(
        weights[weights >= min(weights.max(), total * (1 - settings.top_p) / len(weights))]
    )[::-1]
    least: np.float32 = ranked[ranked[:-1].cumsum().searchsorted(total * settings.top_p)]
    return least


def _draw(weights: Floats, chances: NDArray[np.float64]) -> Ids:
    """First a block of ids, and then one in it: a running sum over a whole row would be slow."""
    rows, size = np.arange(len(weights)), weights.shape[1]
    block, within = _place(np.add.reduceat(weights, np.arange(0, size, _BLOCK), 1), chances)
    ids = block[:, None] * _BLOCK + np.arange(_BLOCK)
    place, _ = _place(weights[rows[:, None], np.minimum(ids, size - 1)] * (ids < size), within)
    return block * _BLOCK + place


def _place(weights: Floats, chances: NDArray[np.float64]) -> tuple[Ids, NDArray[np.float64]]:
    """The entry that each chance falls on, and how far into it."""
    totals, rows = weights.cumsum(1, np.float64), np.arange(len(weights))
    points = np.clip(chances, 0, 1 - 1e-12) * totals[:, -1]
    places = (totals <= points[:, None]).sum(1)
    return places, 1 - (totals[rows, places] - points) / weights[rows, places]
