"""A classifier's files: labelled texts to learn from or score on, and texts to classify."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.io.files import Line, read_lines
from recurra.io.tables import ROWS_BEFORE_HEADER, Column, Table, read_table
from recurra.kinds.results import Result
from recurra.metrics.base import Scores
from recurra.tasks.base import Input, Predict
from recurra.tasks.classify.recipe import ClassifyRecipe

_TEXT_NAMES = "text", "sentence", "review", "question", "message", "content", "comment", "tweet"
LABEL_NAMES = "label", "class", "category", "sentiment", "intent", "topic", "target", "labels"
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*)")
_MAX_LABEL_CHARS = 200

Row = tuple[int, list[str]]  # the line's number, and its text and label


class Example(NamedTuple):
    text: str
    label: str


def read_examples(source: str, recipe: ClassifyRecipe, *, training: bool = False) -> list[Example]:
    lines = list(read_lines(source, recipe.encoding))
    examples = []
    for number, (text, label) in _rows(source, lines, recipe):
        if not label or len(label) > _MAX_LABEL_CHARS:
            raise BadInput(
                f"{source}:{number}: expected a label of 1 to {_MAX_LABEL_CHARS} characters, "
                f"found {label!r:.60}"
            )
        if label.startswith(('["', '{"')):
            raise BadInput(f"{source}:{number}: a text has one class, not {label:.60}")
        if text:
            examples.append(Example(text, label))
    if not examples:
        raise BadInput(f"{source} has no labelled texts")
    return _one_spelling(examples)


def _rows(source: str, lines: Sequence[Line], recipe: ClassifyRecipe) -> Iterator[Row]:
    filled = [line for line in lines if line[1].strip()]
    for index, (_, line) in enumerate(filled[:ROWS_BEFORE_HEADER]):
        if _FASTTEXT_LABEL.search(line) and not line.lstrip().startswith("{"):
            return _fasttext(source, filled[index if index < 2 else 0 :])
    columns = {
        "text": Column(_TEXT_NAMES, recipe.text_column),
        "label": Column(LABEL_NAMES, recipe.label_column),
    }
    table = read_table(source, lines, columns.values())
    return table.pick(_told_by_values(table, columns) or table.find(columns))


def _fasttext(source: str, lines: Sequence[Line]) -> Iterator[Row]:
    for number, line in lines:
        if len(labels := _FASTTEXT_LABEL.findall(line)) != 1:
            raise BadInput(f"{source}:{number}: expected one __label__, found {len(labels)}")
        yield number, [_FASTTEXT_LABEL.sub("", line).strip(), labels[0]]


def _told_by_values(table: Table, columns: dict[str, Column]) -> list[int] | None:
    """Of two columns with no header, the labels are the one whose values repeat."""
    if table.names or table.width != 2 or any(column.given for column in columns.values()):
        return None
    values = [Counter(cells[side] for _, cells in table.rows if cells[1:]) for side in (0, 1)]
    label = int(len(values[1]) < len(values[0]))
    first = table.rows[0][1]
    # A first label that never comes again may be a header's name.
    plain = len(values[0]) != len(values[1]) and first[1:] and values[label][first[label]] > 1
    return [1 - label, label] if plain else None


def _one_spelling(examples: list[Example]) -> list[Example]:
    """Labels that differ only in letter case, as "Spam" and "spam", take the commoner form.
    Single letters may be codes, and are left alone."""
    forms = defaultdict(list)
    for label, _ in Counter(example.label for example in examples).most_common():
        forms[_key(label)].append(label)
    return [Example(text, forms[_key(label)][0]) for text, label in examples]


def _key(label: str) -> str:
    return label.casefold() if len(label) > 1 else label


def read_inputs(source: str, recipe: ClassifyRecipe) -> Iterator[Input]:
    lines = read_lines(source, recipe.encoding)
    return (Input(line, as_line, f"{source}:{number}") for number, line in lines)


def as_line(result: Result) -> str:
    return f"{result.label}\t{result.score:.4f}\n" if result.verdicts else "\n"


def evaluate(examples: Sequence[Example], predict: Predict) -> Scores:
    return score(
        labels_of(predict([one.text for one in examples])), [one.label for one in examples]
    )


def labels_of(results: Sequence[Result]) -> list[str]:
    return [result.label or "" for result in results]


def score(answers: Sequence[str], labels: Sequence[str]) -> Scores:
    """Accuracy, and the mean of the F1 of the file's classes."""
    got, wanted = list(map(_key, answers)), list(map(_key, labels))
    right = Counter(a for a, b in zip(got, wanted, strict=True) if a == b)
    given, due = Counter(got), Counter(wanted)
    f1 = [2 * right[label] / (given[label] + due[label]) for label in due]
    return {
        "accuracy": 100 * right.total() / len(wanted),
        "f1": 100 * sum(f1) / len(f1),
        "examples": len(wanted),
    }
