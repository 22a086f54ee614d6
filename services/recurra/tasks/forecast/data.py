"""Reading a forecaster's files: series to train on, to score on, or to forecast from."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_TENSORS_BYTES
from recurra.kinds.tensors import Tensors
from recurra.series.scaling import Doubles
from recurra.series.tables import SeriesFile, as_tensors, names_in, read_live
from recurra.tasks.base import Input
from recurra.tasks.forecast.recipe import Fitted, ForecastRecipe
from recurra.tasks.rendering import tensors_line


class Series(NamedTuple):
    """One example: a time series, and the recipe that says how to scale and score it."""

    recipe: ForecastRecipe
    targets: list[str]
    inputs: list[str]
    rows: Doubles  # [rows, targets and then inputs]
    first: int = 0  # the rows before it are only history

    @property
    def fitted(self) -> Fitted:
        """The recipe's fitted preprocessing, which must exist by now."""
        assert self.recipe.fitted
        return self.recipe.fitted

    def scaled(self) -> Doubles:
        """Return the rows in standard deviations from the training mean."""
        return np.asarray((self.rows - np.array(self.fitted.mean)) / self.fitted.scale)

    def __repr__(self) -> str:
        """Return the stored form, whose digest names a training run's checkpoint.

        It lists every row, where NumPy's own would leave out the middle of a long array.
        """
        recipe, targets, inputs, array, first = self
        rows = list(map(tuple, np.asarray(array).tolist()))
        return f"Series({recipe=}, {targets=}, {inputs=}, {rows=}, {first=})"


def read_examples(source: str, recipe: ForecastRecipe, *, training: bool = False) -> list[Series]:
    """Read a file's series. For scoring, keep only the test part if the split has one."""
    every = _read(source, recipe, ())
    if training or len(recipe.parts) < 3:
        return every
    return [_part(series, *_split_points(series)[1:]) for series in every]


def hold_out(
    train: Sequence[Series], dev: Sequence[Series] | None, recipe: ForecastRecipe
) -> tuple[list[Series], list[Series]]:
    """Return the train and dev parts. Without a dev file, each series is split by time."""
    if dev is not None:
        if recipe.split:
            raise BadInput("give --dev or a split, not both")
        if (dev[0].targets, dev[0].inputs) != (train[0].targets, train[0].inputs):
            names = ", ".join(train[0].targets)
            raise BadInput(f"the dev file's columns must be {names}, in that order")
        return list(train), list(dev)
    edges = list(map(_split_points, train))
    return (
        [_part(series, 0, end) for series, (end, *_) in zip(train, edges, strict=True)],
        [_part(series, *at[:2]) for series, at in zip(train, edges, strict=True)],
    )


def _split_points(series: Series) -> list[int]:
    """Return the row at which each of the train, dev and any test part ends."""
    count, recipe = len(series.rows), series.recipe
    parts = recipe.parts
    if not parts:
        dev = max(round(count * recipe.dev_fraction), min(2 * recipe.horizon, count // 2))
        return [count - dev, count]
    size = count if max(parts) < 1 else 1
    edges = [round(size * sum(parts[:number])) for number in range(1, len(parts) + 1)]
    if edges[-1] > count:
        raise BadInput(
            f"split={recipe.split} needs {edges[-1]:,} rows, and a series has {count:,}; to score "
            "a whole file, add --set split="
        )
    return edges


def _part(series: Series, first: int, end: int) -> Series:
    """Return the rows from `first` to `end`, with all earlier ones as history."""
    return series._replace(rows=series.rows[:end], first=first)


def _read(source: str, recipe: ForecastRecipe, optional: Sequence[str]) -> list[Series]:
    """Read the series with the recipe's columns, or else the model's, or else all numeric ones."""
    file, fitted = SeriesFile(source, recipe), recipe.fitted
    inputs = list(map(file.name_of, names_in(recipe.input_columns)))
    targets = list(map(file.name_of, names_in(recipe.target_columns)))
    if fitted and not (targets or inputs):
        targets, inputs = fitted.targets, fitted.inputs
    targets = targets or [name for name in file.numeric() if name not in inputs]
    columns = targets + inputs
    if not targets or len(set(columns)) < len(columns):
        raise BadInput(f"{source} needs a column of numbers to forecast, and each only once")
    if fitted and (len(targets), len(inputs)) != (len(fitted.targets), len(fitted.inputs)):
        raise BadInput(
            "give both target_columns and input_columns, as many of each as the model has"
        )
    return [Series(recipe, targets, inputs, one.rows) for one in file.read(columns, optional)]


def _optional_columns(recipe: ForecastRecipe) -> list[str]:
    """Return the columns that a file may lack: a simulation needs no targets."""
    return recipe.fitted.targets if recipe.simulate and recipe.fitted else []


def read_inputs(source: str, recipe: ForecastRecipe) -> Iterator[Input]:
    """Yield an input for each series: to forecast from its end, or to simulate every row."""
    for series in _read(source, recipe, _optional_columns(recipe)):
        history = series.rows[-(recipe.lookback or MAX_TENSORS_BYTES // series.rows[0].nbytes) :]
        chunk = as_tensors(values=series.rows) if recipe.simulate else as_tensors(history=history)
        yield Input(chunk, tensors_line)


def read_chunks(source: str, recipe: ForecastRecipe) -> Iterator[Tensors]:
    """Yield one series as a stream's chunks. Standard input is sent a row at a time."""
    assert recipe.fitted
    if source == "-":
        rows = read_live(source, recipe, recipe.fitted.columns, _optional_columns(recipe))
        return (as_tensors(values=[row]) for row in rows)
    series, *others = _read(source, recipe, _optional_columns(recipe))
    if others:
        raise BadInput(f"a stream is one series, and {source} has {1 + len(others):,}")
    return (as_tensors(values=series.rows[at : at + 64]) for at in range(0, len(series.rows), 64))
