"""Column files: a word and its label on each row, and an empty row between sentences."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from recurra.core.errors import BadInput

_WORD_NAMES = ("word", "token", "form", "words", "tokens", "text")
_LABEL_NAMES = ("label", "tag", "labels", "tags", "ner", "ner_tag", "ner_tags", "upos", "pos")
_SENTENCE_NAME = re.compile(r"sent(ence)?[ _]?(#|id|idx|no|number)?")
# "# note" is a comment, but "#<TAB>SYM" and "# SYM" are rows whose word is "#".
_COMMENT = re.compile(r"#\s[^\t]*=|# \S+ [^\t]*$|-DOCSTART-|sep=.$")
_SAMPLE_ROWS = 1000
_ROWS_BEFORE_HEADER = 10

Line = tuple[int, str]


def read_sentences(
    source: str, lines: Sequence[Line], word_column: str, label_column: str
) -> Iterator[tuple[list[str], list[str]]]:
    """The words and labels of each sentence. A column is a header's name, a number, or "" for
    the usual one."""
    separator = _find_separator(lines)
    rows = [(number, line, _split(line, separator)) for number, line in lines]
    header = _find_header([cells for *_, cells in rows], word_column, label_column)
    names = [] if header is None else [cell.lower() for cell in rows[header][2]]
    rows = rows if header is None else rows[header + 1 :]
    sample = list(
        islice((c for _, line, c in rows if c and not _COMMENT.match(line)), _SAMPLE_ROWS)
    )
    if not sample:
        return
    width = max(2, Counter(map(len, sample)).most_common(1)[0][0])
    indexed = width > 2 and all(cells[0].isdecimal() for cells in sample)
    word = _place(source, word_column, names, _WORD_NAMES, int(indexed), width)
    last = word + 1 if indexed else width - 1
    label = _place(source, label_column, names, _LABEL_NAMES, last, width)
    group = next((i for i, name in enumerate(names) if _SENTENCE_NAME.fullmatch(name)), None)

    words: list[str] = []
    labels: list[str] = []
    current = ""
    for number, line, cells in rows:
        # In a file separated by spaces, "# NN O" has the look of a comment and a row's width.
        if _COMMENT.match(line) and not (cells[0] == "#" and len(cells) == width and not indexed):
            continue
        if cells and (len(cells) != width or not cells[word] or not cells[label]):
            raise BadInput(
                f"{source}:{number}: expected {width} columns with a word and its label, "
                f"found {line[:60]!r}"
            )
        key = current if group is None or not cells else cells[group] or current
        if words and (not cells or key != current):
            yield words, labels
            words, labels = [], []
        current = key
        if cells:
            words.append(cells[word])
            labels.append(cells[label])
    if words:
        yield words, labels


def _find_separator(lines: Sequence[Line]) -> str | None:
    """The separator that most rows have, or None for spaces."""
    rows = (line for _, line in lines if line.strip() and not _COMMENT.match(line))
    sample = list(islice(rows, _SAMPLE_ROWS))
    counts = {mark: sum(mark in line for line in sample) for mark in "\t;,"}
    spaced = sum(" " in line.strip() for line in sample)
    best = max(counts, key=counts.__getitem__)
    # Labels such as "Case=Acc,Nom" put commas on many rows of a file separated by spaces.
    return (
        best
        if counts[best] > len(sample) / 2 and (best == "\t" or counts[best] >= spaced)
        else None
    )


def _split(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return re.findall(r"[^ \t]+", line)
    cells = line.split(separator)
    # Between tabs a quote is usually a word of its own. A spreadsheet quotes whole cells.
    quoted = any(len(cell) > 2 and cell[0] == cell[-1] == '"' for cell in cells)
    if '"' in line and (quoted or separator != "\t"):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    cells = [cell.strip(" ") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(rows: Sequence[list[str]], word_column: str, label_column: str) -> int | None:
    words, labels = {*_WORD_NAMES, word_column.lower()}, {*_LABEL_NAMES, label_column.lower()}
    for index, cells in enumerate(rows[:_ROWS_BEFORE_HEADER]):
        names = {cell.lower() for cell in cells if cell and not cell.isdecimal()}
        if names & words and names & labels:
            return index
    return None


def _place(
    source: str, wanted: str, names: list[str], usual: Sequence[str], default: int, width: int
) -> int:
    if not wanted:
        place = next((names.index(name) for name in usual if name in names), default)
    elif wanted.lower() in names:
        place = names.index(wanted.lower())
    else:
        place = int(wanted) - 1 if wanted.isdecimal() else -1
    if not 0 <= place < width:
        known = ", ".join(names[:width]) or f"1 to {width}"
        raise BadInput(f"{source} has no column {wanted or place + 1!r}; its columns are: {known}")
    return place
