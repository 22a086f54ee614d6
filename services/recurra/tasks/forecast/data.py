"""A forecaster's files: series to learn from, score on, or go on from."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_TENSORS_BYTES
from recurra.kinds.tensors import Tensors
from recurra.metrics.base import Scores
from recurra.series.tables import Row, SeriesFile, as_tensors, names_in, read_live
from recurra.tasks.base import Input, Predict
from recurra.tasks.forecast.recipe import ForecastRecipe
from recurra.tasks.rendering import tensors_line


class Series(NamedTuple):
    recipe: ForecastRecipe
    targets: list[str]
    inputs: list[str]
    rows: list[Row]  # the targets, and then the inputs
    first: int = 0  # the rows before it are only history


def read_examples(source: str, recipe: ForecastRecipe, *, training: bool = False) -> list[Series]:
    """If the recipe's split has a test part, that alone is scored."""
    every = _read(source, recipe, ())
    if training or len(recipe.parts) < 3:
        return every
    return [_part(series, *_edges(series)[1:]) for series in every]


def hold_out(
    train: Sequence[Series], dev: Sequence[Series] | None, recipe: ForecastRecipe
) -> tuple[list[Series], list[Series]]:
    """By time, within each series."""
    if dev is not None:
        if recipe.split:
            raise BadInput("give --dev or a split, not both")
        if (dev[0].targets, dev[0].inputs) != (train[0].targets, train[0].inputs):
            raise BadInput(
                f"the dev file's columns must be {', '.join(train[0].targets)}, in that order"
            )
        return list(train), list(dev)
    edges = list(map(_edges, train))
    return (
        [_part(series, 0, end) for series, (end, *_) in zip(train, edges, strict=True)],
        [_part(series, *at[:2]) for series, at in zip(train, edges, strict=True)],
    )


def _edges(series: Series) -> list[int]:
    """Where each part ends."""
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
    return series._replace(rows=series.rows[:end], first=first)


def _read(source: str, recipe: ForecastRecipe, optional: Sequence[str]) -> list[Series]:
    file = SeriesFile(source, recipe)
    given = [names_in(recipe.target_columns), names_in(recipe.input_columns)]
    if recipe.fitted and not any(given):
        targets, inputs = recipe.fitted.targets, recipe.fitted.inputs
    else:
        inputs = list(map(file.name_of, given[1]))
        targets = list(map(file.name_of, given[0])) or [
            n for n in file.numeric() if n not in inputs
        ]
    if not targets or len({*targets, *inputs}) < len(targets + inputs):
        raise BadInput(f"{source} needs a column of numbers to forecast, and each only once")
    if recipe.fitted and (len(targets), len(inputs)) != tuple(
        map(len, (recipe.fitted.targets, recipe.fitted.inputs))
    ):
        raise BadInput(
            "give both target_columns and input_columns, as many of each as the model has"
        )
    return [
        Series(recipe, targets, inputs, one.rows) for one in file.read(targets + inputs, optional)
    ]


def _unneeded(recipe: ForecastRecipe) -> list[str]:
    return recipe.fitted.targets if recipe.simulate and recipe.fitted else []


def read_inputs(source: str, recipe: ForecastRecipe) -> Iterator[Input]:
    """Each series. A forecast goes on from its end, and a simulation answers every row."""
    for series in _read(source, recipe, _unneeded(recipe)):
        fitting = MAX_TENSORS_BYTES // (8 * len(series.rows[0]))
        rows = (
            {"values": series.rows}
            if recipe.simulate
            else {"history": series.rows[-(recipe.lookback or fitting) :]}
        )
        yield Input(as_tensors(**rows), tensors_line)


def read_chunks(source: str, recipe: ForecastRecipe) -> Iterator[Tensors]:
    assert recipe.fitted
    if source == "-":
        rows = read_live(source, recipe, recipe.fitted.columns, _unneeded(recipe))
        return (as_tensors(values=[row]) for row in rows)
    series, *others = _read(source, recipe, _unneeded(recipe))
    if others:
        raise BadInput(f"a stream is one series, and {source} has {1 + len(others):,}")
    return (as_tensors(values=series.rows[at : at + 64]) for at in range(0, len(series.rows), 64))


def evaluate(examples: Sequence[Series], predict: Predict) -> Scores:
    from recurra.tasks.forecast import scoring

    return scoring.evaluate(examples, predict)


def plot(examples: Sequence[Series], predict: Predict, path: str) -> None:
    from recurra.tasks.forecast import scoring

    scoring.plot(examples[0], predict, path)
