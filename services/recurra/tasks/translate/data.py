"""A translator's files: sentence pairs to learn from or score on, and text to translate."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.core.files import read_lines
from recurra.core.results import Passage
from recurra.tasks import Input, Pack, Predict, Scores
from recurra.tasks.translate.recipe import TranslateRecipe

RECIPE = TranslateRecipe
ANSWER = Passage
METRIC, HIGHER_IS_BETTER = "bleu", True

_HEADER_NAMES = ("source", "src"), ("target", "tgt", "trg")
_LANGUAGE_CODE = re.compile(r"[a-z]{2}([-_][a-z]{2,4})?")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_ROWS_BEFORE_HEADER = 10


class Pair(NamedTuple):
    source: str
    target: str


def read_examples(source: str, recipe: TranslateRecipe, *, training: bool = False) -> list[Pair]:
    """From `SOURCE,TARGET`, two aligned files, or from one tab-separated file."""
    files = _files(source)
    pairs = _aligned(*files) if files[1:] else list(_tab_separated(source, recipe))
    pairs = [pair for pair in pairs if (all if training else any)(pair)]
    if not pairs:
        raise BadInput(f"{source} has no sentence pairs")
    return pairs


def pack(source: str, recipe: TranslateRecipe, folder: str) -> Pack:
    return Pack.of(_files(source), folder)


def _files(source: str) -> list[str]:
    return source.split(",") if source.count(",") == 1 and not Path(source).exists() else [source]


def _aligned(*files: str) -> list[Pair]:
    sources, targets = sides = [[line.strip() for _, line in read_lines(file)] for file in files]
    for side in sides:  # an editor may leave empty lines at the end of one
        while len(side) > min(map(len, sides)) and not side[-1]:
            side.pop()
    if len(sources) != len(targets):
        raise BadInput(
            f"aligned files must be equally long: {files[0]} has {len(sources)} lines "
            f"and {files[1]} has {len(targets)}"
        )
    return list(map(Pair, sources, targets))


def _tab_separated(file: str, recipe: TranslateRecipe) -> Iterator[Pair]:
    rows = [(number, line.split("\t")) for number, line in read_lines(file) if line.strip()]
    columns = recipe.source_column, recipe.target_column
    for index, (_, cells) in enumerate(rows[:_ROWS_BEFORE_HEADER]):
        names = [cell.strip().strip('"').lower() for cell in cells]
        named = [i for side in _HEADER_NAMES for i, name in enumerate(names, 1) if name in side]
        codes = len({*names[:2]}) == 2 and all(map(_LANGUAGE_CODE.fullmatch, names[:2]))
        if len(named) == 2 and columns == (1, 2):
            columns = named[0], named[1]
        if len(named) == 2 or (codes and index == 0):
            rows = rows[index + 1 :]
            break
    all_quoted = all(_QUOTED.fullmatch(cells[0]) for _, cells in rows)
    for number, cells in rows:
        if len(cells) < max(columns):
            raise BadInput(
                f"{file}:{number}: expected {max(columns)} tab-separated columns, found "
                f"{len(cells)}; give two aligned files as SOURCE,TARGET"
            )
        yield Pair(*(_unquoted(cells[column - 1].strip(), all_quoted) for column in columns))


def _unquoted(cell: str, all_quoted: bool) -> str:
    """A spreadsheet wraps every cell, or those that hold quotes, which it doubles. Other quotes
    are text."""
    if _QUOTED.fullmatch(cell) and (all_quoted or '""' in cell[1:-1]):
        return cell[1:-1].replace('""', '"')
    return cell


def read_inputs(source: str, recipe: TranslateRecipe) -> Iterator[Input]:
    return (Input(line, lambda result: result.text + "\n") for _, line in read_lines(source))


def evaluate(examples: Sequence[Pair], predict: Predict) -> Scores:
    results = predict([pair.source for pair in examples])
    return score([result.text for result in results], [pair.target for pair in examples])


def score(texts: Sequence[str], references: Sequence[str], *, chrf: bool = True) -> Scores:
    """Cased sacreBLEU and chrF on raw text, with their signatures."""
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    sample = "".join(references)
    chinese = sum("\u4e00" <= c <= "\u9fff" for c in sample) > len(sample) / 3
    metrics = {"bleu": BLEU(tokenize="zh" if chinese else "13a", force=True), "chrf": CHRF()}
    scores: Scores = {}
    for name in ("bleu", "chrf") if chrf else ("bleu",):
        scores[name] = metrics[name].corpus_score(texts, [references]).score
        scores[f"{name}_signature"] = str(metrics[name].get_signature())
    return scores | {"sentences": len(texts)}
