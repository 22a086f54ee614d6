"""Its files: a row for each measurement, with the name of its series and that series' class."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.io.tables import Column
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.metrics.base import Scores
from recurra.series.tables import Measured, Row, SeriesFile, as_tensors, names_in, read_live
from recurra.tasks.base import Input, Predict
from recurra.tasks.classify.data import LABEL_NAMES, as_line, labels_of, score
from recurra.tasks.classify_series.recipe import SeriesClassifyRecipe


class Example(NamedTuple):
    columns: list[str]
    rows: list[Row]
    label: str


def _read(
    source: str, recipe: SeriesClassifyRecipe, label: Column | None
) -> tuple[list[str], list[Measured]]:
    file = SeriesFile(source, recipe, label)
    given = list(map(file.name_of, names_in(recipe.input_columns)))
    columns = recipe.fitted.columns if recipe.fitted else given or file.numeric()
    return columns, file.read(columns)


def read_examples(
    source: str, recipe: SeriesClassifyRecipe, *, training: bool = False
) -> list[Example]:
    columns, every = _read(source, recipe, Column((*LABEL_NAMES, "activity"), recipe.label_column))
    if unlabelled := [one.name for one in every if not one.label]:
        raise BadInput(f"{source}: series {unlabelled[0]!r:.40} has no label in its first row")
    return [Example(columns, one.rows, one.label) for one in every]


def read_inputs(source: str, recipe: SeriesClassifyRecipe) -> Iterator[Input]:
    return (Input(as_tensors(values=one.rows), as_line) for one in _read(source, recipe, None)[1])


def read_chunks(source: str, recipe: SeriesClassifyRecipe) -> Iterator[Chunk]:
    assert recipe.fitted
    if source == "-":
        yield from (
            as_tensors(values=[r]) for r in read_live(source, recipe, recipe.fitted.columns, ())
        )
        return
    for _, rows, _ in _read(source, recipe, None)[1]:
        yield from (as_tensors(values=rows[at : at + 64]) for at in range(0, len(rows), 64))
        yield FLUSH


def evaluate(examples: Sequence[Example], predict: Predict) -> Scores:
    results = predict(as_tensors(values=one.rows) for one in examples)
    return score(labels_of(results), [one.label for one in examples])
