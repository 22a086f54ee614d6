"""A translator's files: sentence pairs to learn from or score on, and text to translate."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.io.files import read_lines
from recurra.io.tables import ROWS_BEFORE_HEADER, Column, read_table
from recurra.metrics.base import Scores
from recurra.metrics.bleu import translation_scores
from recurra.tasks.base import Input, Pack, Predict
from recurra.tasks.translate.recipe import TranslateRecipe

_SOURCE_NAMES, _TARGET_NAMES = ("source", "src"), ("target", "tgt", "trg")
_LANGUAGE = re.compile(r"[a-z]{2}([-_][a-z]{2,4})?", re.IGNORECASE)


class Pair(NamedTuple):
    source: str
    target: str


def read_examples(source: str, recipe: TranslateRecipe, *, training: bool = False) -> list[Pair]:
    """From `SOURCE,TARGET`, two aligned files, or from one table."""
    files = _files(source)
    pairs = _aligned(files, recipe.encoding) if files[1:] else _from_table(source, recipe)
    pairs = [pair for pair in pairs if (all if training else any)(pair)]
    if not pairs:
        raise BadInput(f"{source} has no sentence pairs")
    return pairs


def pack(source: str, recipe: TranslateRecipe, folder: str) -> Pack:
    return Pack.of(_files(source), folder)


def _files(source: str) -> list[str]:
    return source.split(",") if source.count(",") == 1 and not Path(source).exists() else [source]


def _aligned(files: list[str], encoding: str) -> list[Pair]:
    sides = [[line.strip() for _, line in read_lines(file, encoding)] for file in files]
    sources, targets = sides
    for side in sides:  # an editor may leave empty lines at the end of one
        while len(side) > min(map(len, sides)) and not side[-1]:
            side.pop()
    if len(sources) != len(targets):
        raise BadInput(
            f"aligned files must be equally long: {files[0]} has {len(sources)} lines "
            f"and {files[1]} has {len(targets)}"
        )
    return list(map(Pair, sources, targets))


def _from_table(file: str, recipe: TranslateRecipe) -> list[Pair]:
    columns = (
        Column(_SOURCE_NAMES, recipe.source_column),
        Column(_TARGET_NAMES, recipe.target_column),
    )
    table = read_table(file, read_lines(file, recipe.encoding), columns)
    if not table.names:
        if all(len(cells) < 2 for _, cells in table.rows[:ROWS_BEFORE_HEADER]):
            raise BadInput(f"{file} has one column; give two aligned files as SOURCE,TARGET")
        for index, (_, cells) in enumerate(table.rows[:ROWS_BEFORE_HEADER]):
            if len(cells) > 1:
                if cells[0] != cells[1] and all(map(_LANGUAGE.fullmatch, cells[:2])):
                    table = table._replace(rows=table.rows[index + 1 :])
                break
    places = [column.place(file, table.names, table.width) for column in columns]
    places = [usual if place is None else place for usual, place in enumerate(places)]
    return [Pair(*cells) for _, cells in table.pick(places)]


def read_inputs(source: str, recipe: TranslateRecipe) -> Iterator[Input]:
    for number, line in read_lines(source, recipe.encoding):
        yield Input(line, lambda result: result.text + "\n", f"{source}:{number}")


def evaluate(examples: Sequence[Pair], predict: Predict) -> Scores:
    results = predict([pair.source for pair in examples])
    return translation_scores(
        [result.text for result in results], [pair.target for pair in examples]
    )
