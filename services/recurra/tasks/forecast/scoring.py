"""Scoring a served forecaster beside its baselines, and drawing its answers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_ANSWERS_BYTES, MAX_TENSORS_BYTES
from recurra.io.plots import panels
from recurra.kinds.tensors import Tensors
from recurra.metrics.base import Scores
from recurra.series.scaling import Doubles
from recurra.tasks.base import Predict
from recurra.tasks.forecast import baselines

if TYPE_CHECKING:
    from recurra.tasks.forecast.data import Series

_HISTORY_ROWS, _DRAWN_ROWS, _DRAWN_TARGETS = 2000, 500, 7


class Trial(NamedTuple):
    """A stretch of a series as it is scored, in scaled units."""

    given: Doubles  # [rows, columns], as the model sees them
    first: int  # the row of the first answer that counts
    truth: Doubles  # [answers, horizon, targets]


def scaled(series: "Series") -> Doubles:
    fitted = series.recipe.fitted
    assert fitted
    values: Doubles = (
        np.array(series.rows).reshape(-1, len(fitted.mean)) - fitted.mean
    ) / fitted.scale
    return values


def trials(series: "Series") -> Iterator[Trial]:
    """Every forecast whose whole horizon lies in the scored part, or one free run of that part. A
    series too long for one input is taken in stretches, each with some history."""
    recipe, values, targets = series.recipe, scaled(series), len(series.targets)
    horizon, fitting = recipe.horizon, MAX_TENSORS_BYTES // (8 * values.shape[1])
    history = recipe.lookback or (
        recipe.warm_rows if recipe.simulate else min(_HISTORY_ROWS, fitting // 2)
    )
    most = max(1, min(fitting - history, MAX_ANSWERS_BYTES // (24 * horizon * targets + 16) - 1))
    if recipe.simulate:
        for first in range(max(series.first, history), len(values), most):
            given = values[first - history : first + most].copy()
            given[history:, :targets] = np.nan
            yield Trial(given, history, values[first : first + most, None, :targets])
        return
    for first in range(max(0, series.first - 1), len(values) - horizon, most):
        start, end = max(0, first + 1 - history), min(first + most, len(values) - horizon)
        truth = sliding_window_view(values[first + 1 : end + horizon, :targets], horizon, 0)
        yield Trial(values[start:end], first - start, truth.swapaxes(1, 2))


def _answers(series: "Series", some: Sequence[Trial], predict: Predict) -> Iterator[Doubles]:
    """For each trial: [forecast and low and high, answers, horizon, targets]."""
    fitted, count = series.recipe.fitted, len(series.targets)
    assert fitted
    raws = [(trial.given * fitted.scale + fitted.mean, trial.first + 1) for trial in some]
    results = predict(Tensors.of({"history": raw[:at], "values": raw[at:]}) for raw, at in raws)
    for trial, result in zip(some, results, strict=True):
        rows = np.frombuffer(b"".join([one.data for one in result.tensors])).reshape(
            len(trial.truth), -1
        )
        parts = rows[:, : 3 * trial.truth[0].size].reshape(len(rows), 3, -1, count).swapaxes(0, 1)
        yield (parts - fitted.mean[:count]) / fitted.scale[:count]


def _baselines(series: "Series", trial: Trial) -> dict[str, Doubles]:
    recipe = series.recipe
    assert recipe.fitted
    linear = np.array(recipe.fitted.linear)
    if recipe.simulate:
        return baselines.simulations(trial.given, linear, trial.first)
    return baselines.forecasts(trial.given, linear, trial.first, recipe.horizon)


def all_trials(examples: Sequence["Series"]) -> list[Trial]:
    found = [
        trial for series in examples for trial in trials(series) if np.isfinite(trial.truth).any()
    ]
    if not found:
        raise BadInput(
            "no series has a part to score that is longer than the horizon, or than warm_rows; "
            "give more rows, or lower those"
        )
    return found


def evaluate(examples: Sequence["Series"], predict: Predict) -> Scores:
    series, every = examples[0], all_trials(examples)
    assert series.recipe.fitted
    scale, sums = (
        np.array(series.recipe.fitted.scale[: len(series.targets)]),
        defaultdict[str, float](float),
    )
    for trial, (forecast, low, high) in zip(every, _answers(series, every, predict), strict=True):
        for name, values in {"": forecast, **_baselines(series, trial)}.items():
            errors, prefix = values - trial.truth, name and f"{name}_"
            sums[f"{prefix}mse"] += float(np.nansum(errors**2))
            sums[f"{prefix}rmse"] += float(np.nansum((errors * scale) ** 2))
        sums["mae"] += float(np.nansum(np.abs(forecast - trial.truth)))
        sums["coverage"] += 100 * int(((low <= trial.truth) & (trial.truth <= high)).sum())
    count = sum(int(np.isfinite(trial.truth).sum()) for trial in every)
    means: Scores = {k: (v / count) ** (0.5 if k.endswith("rmse") else 1) for k, v in sums.items()}
    return means | {"values": count}


def plot(series: "Series", predict: Predict, path: str) -> None:
    """The start of the scored part, as forecasts laid end to end."""
    trial, fitted = all_trials([series])[0], series.recipe.fitted
    assert fitted
    ((forecast, low, high),), horizon = _answers(series, [trial], predict), series.recipe.horizon
    lines = {
        "observed": trial.truth,
        "model": forecast,
        "linear": _baselines(series, trial)["linear"],
    }
    count = len(forecast) if series.recipe.simulate else max(_DRAWN_ROWS, 1)

    def drawn(values: Doubles, target: int) -> Doubles:
        return (
            values[:count:horizon, :, target].ravel() * fitted.scale[target] + fitted.mean[target]
        )

    with panels(path, min(len(series.targets), _DRAWN_TARGETS)) as every:
        for target, axes in enumerate(every):
            for (name, values), colour in zip(lines.items(), ("black", "C0", "C1"), strict=True):
                axes.plot(drawn(values, target), label=name, color=colour, linewidth=1)
            band = drawn(low, target), drawn(high, target)
            axes.fill_between(range(len(band[0])), *band, alpha=0.2, label="interval")
            axes.set_ylabel(series.targets[target], parse_math=False)
        every[0].legend(ncols=4)
        every[-1].set_xlabel("row")
