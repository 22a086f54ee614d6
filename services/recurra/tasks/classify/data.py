"""Reading a text classifier's files, and scoring it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.io.files import Line, read_lines
from recurra.io.tables import ROWS_BEFORE_HEADER, Column, Table, read_table
from recurra.metrics.base import Scores
from recurra.metrics.classification import label_key, score_results
from recurra.recipes.pooling import LABEL_NAMES
from recurra.tasks.base import Input, Predict
from recurra.tasks.classify.recipe import ClassifyRecipe
from recurra.tasks.rendering import verdict_line

_TEXT_NAMES = "text", "sentence", "review", "question", "message", "content", "comment", "tweet"
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*)")
_MAX_LABEL_CHARS = 200

Row = tuple[int, list[str]]  # the line's number, and its text and label


class Example(NamedTuple):
    """A text with its class."""

    text: str
    label: str


def read_examples(source: str, recipe: ClassifyRecipe, *, training: bool = False) -> list[Example]:
    """Read labelled texts from a table or a fastText file, leaving out empty texts."""
    lines = list(read_lines(source, recipe.encoding))
    examples = []
    for number, (text, label) in _read_rows(source, lines, recipe):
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
    return _unify_label_case(examples)


def _read_rows(source: str, lines: Sequence[Line], recipe: ClassifyRecipe) -> Iterator[Row]:
    """Detect the file's format, and yield each row's text and label."""
    filled = [line for line in lines if line[1].strip()]
    for index, (_, line) in enumerate(filled[:ROWS_BEFORE_HEADER]):
        if _FASTTEXT_LABEL.search(line) and not line.lstrip().startswith("{"):
            return _read_fasttext(source, filled[index if index < 2 else 0 :])
    columns = {
        "text": Column(_TEXT_NAMES, recipe.text_column),
        "label": Column(LABEL_NAMES, recipe.label_column),
    }
    table = read_table(source, lines, columns.values())
    return table.pick(_infer_columns(table, columns) or table.find(columns))


def _read_fasttext(source: str, lines: Sequence[Line]) -> Iterator[Row]:
    """Yield the text and label of lines that each hold one `__label__NAME`."""
    for number, line in lines:
        if len(labels := _FASTTEXT_LABEL.findall(line)) != 1:
            raise BadInput(f"{source}:{number}: expected one __label__, found {len(labels)}")
        yield number, [_FASTTEXT_LABEL.sub("", line).strip(), labels[0]]


def _infer_columns(table: Table, columns: dict[str, Column]) -> list[int] | None:
    """Return the indices of the text and label columns of a two-column table with no header.

    The labels are the column whose values repeat more. None means that this cannot be told.
    """
    if table.names or table.width != 2 or any(column.given for column in columns.values()):
        return None
    values = [Counter(cells[side] for _, cells in table.rows if cells[1:]) for side in (0, 1)]
    label = int(len(values[1]) < len(values[0]))
    first = table.rows[0][1]
    # A first label that never comes again may be a header's name.
    is_clear = len(values[0]) != len(values[1]) and first[1:] and values[label][first[label]] > 1
    return [1 - label, label] if is_clear else None


def _unify_label_case(examples: list[Example]) -> list[Example]:
    """Give labels that differ only in letter case, as "Spam" and "spam", the commoner form."""
    forms = defaultdict(list)
    for label, _ in Counter(example.label for example in examples).most_common():
        forms[label_key(label)].append(label)
    return [Example(text, forms[label_key(label)][0]) for text, label in examples]


def read_inputs(source: str, recipe: ClassifyRecipe) -> Iterator[Input]:
    """Read each line as one text to classify."""
    lines = read_lines(source, recipe.encoding)
    return (Input(line, verdict_line, f"{source}:{number}") for number, line in lines)


def evaluate(examples: Sequence[Example], predict: Predict) -> Scores:
    """Return the model's accuracy and macro F1 on the examples."""
    results = predict([one.text for one in examples])
    return score_results(results, [one.label for one in examples])
