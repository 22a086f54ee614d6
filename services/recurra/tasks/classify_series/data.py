"""Reading a series classifier's files, and scoring it.

A file has a row for each measurement, with the name of its series and that series' class.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from recurra.core.errors import BadInput
from recurra.io.tables import Column
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.metrics.base import Scores
from recurra.metrics.classification import score_results
from recurra.recipes.pooling import LABEL_NAMES
from recurra.series.scaling import Doubles
from recurra.series.tables import Measured, SeriesFile, as_tensors, names_in, read_live
from recurra.tasks.base import Input, Predict
from recurra.tasks.classify_series.recipe import SeriesClassifyRecipe
from recurra.tasks.rendering import verdict_line


class Example(NamedTuple):
    """One series with its class."""

    columns: list[str]
    rows: Doubles
    label: str

    def __repr__(self) -> str:
        """Return the stored form, whose digest names a training run's checkpoint.

        It lists every row, where NumPy's own would leave out the middle of a long array.
        """
        rows = list(map(tuple, np.asarray(self.rows).tolist()))
        return f"Example(columns={self.columns}, {rows=}, label={self.label!r})"


def _read(
    source: str, recipe: SeriesClassifyRecipe, label: Column | None
) -> tuple[list[str], list[Measured]]:
    """Return the names of the input columns, and every series in the file."""
    file = SeriesFile(source, recipe, label)
    given = list(map(file.name_of, names_in(recipe.input_columns)))
    columns = recipe.fitted.columns if recipe.fitted else given or file.numeric()
    return columns, file.read(columns)


def read_examples(
    source: str, recipe: SeriesClassifyRecipe, *, training: bool = False
) -> list[Example]:
    """Read labelled series. Each takes its label from its first row."""
    columns, every = _read(source, recipe, Column((*LABEL_NAMES, "activity"), recipe.label_column))
    if unlabelled := [one.name for one in every if not one.label]:
        raise BadInput(f"{source}: series {unlabelled[0]!r:.40} has no label in its first row")
    return [Example(columns, one.rows, one.label) for one in every]


def read_inputs(source: str, recipe: SeriesClassifyRecipe) -> Iterator[Input]:
    """Read each series as one input to classify."""
    _, every = _read(source, recipe, None)
    return (Input(as_tensors(values=one.rows), verdict_line) for one in every)


def read_chunks(source: str, recipe: SeriesClassifyRecipe) -> Iterator[Chunk]:
    """Stream standard input a row at a time, or a file's series with a flush after each."""
    assert recipe.fitted
    if source == "-":
        yield from (
            as_tensors(values=[r]) for r in read_live(source, recipe, recipe.fitted.columns, ())
        )
        return
    _, every = _read(source, recipe, None)
    for rows in (series.rows for series in every):
        yield from (as_tensors(values=rows[at : at + 64]) for at in range(0, len(rows), 64))
        yield FLUSH


def evaluate(examples: Sequence[Example], predict: Predict) -> Scores:
    """Return the model's accuracy and macro F1 on the examples."""
    results = predict(as_tensors(values=one.rows) for one in examples)
    return score_results(results, [one.label for one in examples])
