"""Errors of predicted numbers: forecasts, simulations and a graph's values."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recurra.metrics.base import Metric, Scores

MSE = Metric("mse", higher_is_better=False)


class Forecasts(NamedTuple):
    """A model's forecasts beside the truth. Each array is [..., targets], in scaled units."""

    truth: NDArray[np.float64]  # NaN where it is missing
    point: NDArray[np.float64]
    low: NDArray[np.float64]  # the bounds of the prediction interval
    high: NDArray[np.float64]
    baselines: Mapping[str, NDArray[np.float64]]


def regression_scores(predictions: Sequence[float], references: Sequence[float]) -> Scores:
    """Return the mean squared error and its root."""
    mse = math.dist(predictions, references) ** 2 / len(predictions)
    return {MSE.name: mse, "rmse": math.sqrt(mse)}


def forecast_scores(parts: Iterable[Forecasts], scale: Sequence[float]) -> Scores:
    """Return the errors of the model and its baselines, and its intervals' coverage in percent.

    MSE and MAE are in scaled units. Each target's `scale` puts RMSE in the data's own units.
    """
    sums: dict[str, float] = defaultdict(float)
    count = 0
    for truth, point, low, high, baselines in parts:
        for name, values in {"": point, **baselines}.items():
            errors, prefix = values - truth, name and f"{name}_"
            sums[f"{prefix}mse"] += float(np.nansum(errors**2))
            sums[f"{prefix}rmse"] += float(np.nansum((errors * np.array(scale)) ** 2))
        sums["mae"] += float(np.nansum(np.abs(point - truth)))
        sums["coverage"] += 100 * int(((low <= truth) & (truth <= high)).sum())
        count += int(np.isfinite(truth).sum())
    means: Scores = {k: (v / count) ** (0.5 if k.endswith("rmse") else 1) for k, v in sums.items()}
    return means | {"values": count}
