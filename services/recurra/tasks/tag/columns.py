"""Reads column files: a word and its label on each row, and an empty row between sentences."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from recurra.core.errors import BadInput
from recurra.io import tables
from recurra.io.files import Line
from recurra.io.tables import ROWS_BEFORE_HEADER, SAMPLE_ROWS, Column
from recurra.tasks.tag.sentence import Rows

_WORD_NAMES = ("word", "token", "form", "words", "tokens", "text")
_LABEL_NAMES = ("label", "tag", "labels", "tags", "ner", "ner_tag", "ner_tags", "upos", "pos")
_SENTENCE_NAME = re.compile(r"sent(ence)?[ _]?(#|id|idx|no|number)?", re.IGNORECASE)
# "# note" is a comment, but "#<TAB>SYM" and "# SYM" are rows whose word is "#".
_COMMENT = re.compile(r"#\s[^\t]*=|# \S+ [^\t]*$|# new(par|doc)$|-DOCSTART-|sep=.$")


def read_sentences(
    source: str, lines: Sequence[Line], word_column: str, label_column: str
) -> Iterator[Rows]:
    """Yield a column file's sentences.

    Each column is given as a header's name, a number, or "" to detect it.
    """
    separator = _find_separator(lines)
    rows = [(number, line, _split(line, separator)) for number, line in lines]
    wanted = Column(_WORD_NAMES, word_column), Column(_LABEL_NAMES, label_column)
    names: list[str] = []
    for index, (*_, cells) in enumerate(rows[:ROWS_BEFORE_HEADER]):
        if tables.is_header(cells, wanted):
            names, rows = cells, rows[index + 1 :]
            break
    sample = list(islice((c for _, line, c in rows if c and not _COMMENT.match(line)), SAMPLE_ROWS))
    if not sample:
        return
    width = tables.usual_width(sample)
    indexed = width > 2 and all(cells[0].isdecimal() for cells in sample)
    word, label = (column.place(source, names, width) for column in wanted)
    word = int(indexed) if word is None else word
    label = (word + 1 if indexed else width - 1) if label is None else label
    sentence_columns = (i for i, name in enumerate(names[:width]) if _SENTENCE_NAME.fullmatch(name))
    group = next(sentence_columns, None)

    sentence, comments, current = Rows([], [], [], []), [], ""
    for number, line, cells in rows:
        # In a file separated by spaces, "# NN O" has the look of a comment and a row's width.
        if _COMMENT.match(line) and not (
            cells[0] == "#" and len(cells) == width and not indexed and "=" not in cells
        ):
            comments.append(line)
            continue
        if cells and not (len(cells) == width > max(word, label) and cells[word] and cells[label]):
            raise BadInput(
                f"{source}:{number}: expected {width} columns with a word and its label, "
                f"found {line[:60]!r}"
            )
        key = current if group is None or not cells else cells[group] or current
        if sentence.words and (not cells or key != current):
            yield sentence
            sentence = Rows([], [], [], [])
        current = key
        if cells:
            sentence.words.append(cells[word])
            sentence.labels.append(cells[label])
            sentence.numbers.append(number)
            sentence.comments.extend(comments)
            comments.clear()
    if sentence.words:
        yield sentence


def _find_separator(lines: Sequence[Line]) -> str | None:
    """Return the character that separates the columns, or None if spaces do."""
    rows = (line for _, line in lines if line.strip() and not _COMMENT.match(line))
    sample = list(islice(rows, SAMPLE_ROWS))
    best = tables.find_separator(sample, "\t;,")
    if best is None or best == "\t":
        return best
    # Labels such as "Case=Acc,Nom" put commas on many rows of a file separated by spaces.
    spaced = sum(" " in line.strip() for line in sample)
    return best if sum(best in line for line in sample) >= spaced else None


def _is_quoted(cell: str) -> bool:
    return len(cell) > 2 and tables.QUOTED.fullmatch(cell) is not None


def _split(line: str, separator: str | None) -> list[str]:
    """Split a line into cells, without any empty ones at its end."""
    if separator is None:
        return re.findall(r"[^ \t]+", line)
    cells = line.split(separator)
    # Between tabs a quote is usually a word of its own. A spreadsheet quotes whole cells.
    if '"' in line and (separator != "\t" or any(map(_is_quoted, cells))):
        cells = tables.split_line(line, separator)
    cells = [cell.strip(" ") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
