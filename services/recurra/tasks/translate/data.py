"""Reads a translator's sentence pairs and input text, and evaluates it."""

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
    """A sentence and its reference translation."""

    source: str
    target: str


def read_examples(source: str, recipe: TranslateRecipe, *, training: bool = False) -> list[Pair]:
    """Read pairs from two aligned files, given as `SOURCE,TARGET`, or from one table.

    Training drops a pair with either side empty, and evaluation only one with both empty.
    """
    files = _files(source)
    pairs = _aligned(files, recipe.encoding) if files[1:] else _from_table(source, recipe)
    pairs = [pair for pair in pairs if (all if training else any)(pair)]
    if not pairs:
        raise BadInput(f"{source} has no sentence pairs")
    return pairs


def pack(source: str, recipe: TranslateRecipe, folder: str) -> Pack:
    """List the one or two files to upload for a remote training job."""
    return Pack.of(_files(source), folder)


def _files(source: str) -> list[str]:
    """Split `SOURCE,TARGET` into its two names, unless a file has that very name."""
    return source.split(",") if source.count(",") == 1 and not Path(source).exists() else [source]


def _aligned(files: list[str], encoding: str) -> list[Pair]:
    """Pair the lines of two files."""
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
    """Read pairs from a table's source and target columns, or else from its first two.

    A first row of language codes, such as `en` and `fr`, is skipped as a header.
    """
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
    indices = [column.place(file, table.names, table.width) for column in columns]
    indices = [default if found is None else found for default, found in enumerate(indices)]
    return [Pair(*cells) for _, cells in table.pick(indices)]


def read_inputs(source: str, recipe: TranslateRecipe) -> Iterator[Input]:
    """Yield each line of a file as an input to translate."""
    for number, line in read_lines(source, recipe.encoding):
        yield Input(line, lambda result: result.text + "\n", f"{source}:{number}")


def evaluate(examples: Sequence[Pair], predict: Predict) -> Scores:
    """Translate the sources, and return BLEU and chrF against the references."""
    results = predict([pair.source for pair in examples])
    return translation_scores(
        [result.text for result in results], [pair.target for pair in examples]
    )
