"""Scoring a served forecaster beside its baselines, and plotting its forecasts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_ANSWERS_BYTES, MAX_TENSORS_BYTES
from recurra.io.plots import panels
from recurra.kinds.tensors import Tensors
from recurra.metrics.base import Scores
from recurra.metrics.regression import Forecasts, forecast_scores
from recurra.series.scaling import Doubles
from recurra.tasks.base import Predict
from recurra.tasks.forecast import baselines
from recurra.tasks.forecast.data import Series

_HISTORY_ROWS, _PLOTTED_ROWS, _PLOTTED_TARGETS = 2000, 500, 7


class Backtest(NamedTuple):
    """A stretch of a series to predict and score, in scaled units."""

    given: Doubles  # [rows, columns], as the model sees them
    first: int  # the row of the first answer that counts
    truth: Doubles  # [answers, horizon, targets]


def _backtests(series: Series) -> Iterator[Backtest]:
    """Yield every forecast whose whole horizon lies in the scored part, or one free run of it.

    A series too long for one input is taken in stretches, each with some history.
    """
    recipe, values, targets = series.recipe, series.scaled(), len(series.targets)
    horizon, fitting = recipe.horizon, MAX_TENSORS_BYTES // (8 * values.shape[1])
    warm_up = recipe.warm_rows if recipe.simulate else min(_HISTORY_ROWS, fitting // 2)
    history = recipe.lookback or warm_up
    # An answer is three float64 values for each step and target, with its surprise and reset flag.
    most = max(1, min(fitting - history, MAX_ANSWERS_BYTES // (24 * horizon * targets + 16) - 1))
    if recipe.simulate:
        for first in range(max(series.first, history), len(values), most):
            given = values[first - history : first + most].copy()
            given[history:, :targets] = np.nan
            yield Backtest(given, history, values[first : first + most, None, :targets])
        return
    for first in range(max(0, series.first - 1), len(values) - horizon, most):
        start, end = max(0, first + 1 - history), min(first + most, len(values) - horizon)
        truth = sliding_window_view(values[first + 1 : end + horizon, :targets], horizon, 0)
        yield Backtest(values[start:end], first - start, truth.swapaxes(1, 2))


def _predictions(series: Series, some: Sequence[Backtest], predict: Predict) -> Iterator[Doubles]:
    """Yield the model's scaled forecast, low and high as [3, answers, horizon, targets]."""
    fitted, count = series.fitted, len(series.targets)
    raws = [(one.given * fitted.scale + fitted.mean, one.first + 1) for one in some]
    results = predict(Tensors.of({"history": raw[:at], "values": raw[at:]}) for raw, at in raws)
    for backtest, result in zip(some, results, strict=True):
        data = b"".join([one.data for one in result.tensors])
        rows = np.frombuffer(data).reshape(len(backtest.truth), -1)
        parts = rows[:, : 3 * backtest.truth[0].size].reshape(len(rows), 3, -1, count)
        yield (parts.swapaxes(0, 1) - fitted.mean[:count]) / fitted.scale[:count]


def _baselines(series: Series, backtest: Backtest) -> dict[str, Doubles]:
    """Return each baseline's predictions, by its name."""
    recipe, linear = series.recipe, np.array(series.fitted.linear)
    if recipe.simulate:
        return baselines.simulations(backtest.given, linear, backtest.first)
    return baselines.forecasts(backtest.given, linear, backtest.first, recipe.horizon)


def backtests(examples: Sequence[Series]) -> list[Backtest]:
    """Return the backtests of all series, leaving out those with no observed value."""
    found = [one for s in examples for one in _backtests(s) if np.isfinite(one.truth).any()]
    if not found:
        raise BadInput(
            "no series has a part to score that is longer than the horizon, or than warm_rows; "
            "give more rows, or lower those"
        )
    return found


def evaluate(examples: Sequence[Series], predict: Predict) -> Scores:
    """Score the model and the baselines. RMSE is in the data's units; MSE and MAE are scaled."""
    series, every = examples[0], backtests(examples)
    predictions = _predictions(series, every, predict)
    parts = (
        Forecasts(backtest.truth, point, low, high, _baselines(series, backtest))
        for backtest, (point, low, high) in zip(every, predictions, strict=True)
    )
    return forecast_scores(parts, series.fitted.scale[: len(series.targets)])


def plot(examples: Sequence[Series], predict: Predict, path: str) -> None:
    """Plot the start of the first series' scored part, as forecasts laid end to end."""
    series, backtest = examples[0], backtests(examples[:1])[0]
    ((forecast, low, high),) = _predictions(series, [backtest], predict)
    linear = _baselines(series, backtest)["linear"]
    lines = {"observed": backtest.truth, "model": forecast, "linear": linear}
    count = len(forecast) if series.recipe.simulate else _PLOTTED_ROWS

    def drawn(values: Doubles, target: int) -> Doubles:
        joined = values[: count : series.recipe.horizon, :, target].ravel()
        return joined * series.fitted.scale[target] + series.fitted.mean[target]

    with panels(path, min(len(series.targets), _PLOTTED_TARGETS)) as every:
        for target, axes in enumerate(every):
            for (name, values), colour in zip(lines.items(), ("black", "C0", "C1"), strict=True):
                axes.plot(drawn(values, target), label=name, color=colour, linewidth=1)
            band = drawn(low, target), drawn(high, target)
            axes.fill_between(range(len(band[0])), *band, alpha=0.2, label="interval")
            axes.set_ylabel(series.targets[target], parse_math=False)
        every[0].legend(ncols=4)
        every[-1].set_xlabel("row")
