"""Reads CoNLL-U sentences, and writes them back with new labels."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from recurra.core.errors import BadInput
from recurra.io.downloads import file_name

COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

_ID = re.compile(r"\d{1,9}([-.]\d{1,9})?")


@dataclass
class Block:
    """One sentence with every one of its lines, as cells. `words` are the rows to be tagged."""

    rows: list[list[str]] = field(default_factory=list)
    words: list[list[str]] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # the line of each word

    def comments(self) -> list[str]:
        """Return the sentence's comment lines."""
        return [row[0] for row in self.rows if len(row) == 1]

    def tokens(self) -> dict[int, tuple[str, int]]:
        """Return each multiword token's form and number of words, by its first word's index."""
        ranges = (
            (*row[0].split("-"), row[1]) for row in self.rows if len(row) > 1 and "-" in row[0]
        )
        return {int(a) - 1: (form, max(1, int(b) - int(a) + 1)) for a, b, form in ranges}

    def relabelled(self, column: int, labels: Sequence[str]) -> str:
        """Put `labels` in a column of the words, and return the sentence as CoNLL-U."""
        for row, label in zip(self.words, labels, strict=True):
            row[column] = label
        return "".join("\t".join(row) + "\n" for row in self.rows) + "\n"


def looks_like(source: str, lines: Iterable[str]) -> bool:
    """Return whether a file that starts with `lines` is CoNLL-U, by its name or first row."""
    if file_name(source).lower().removesuffix(".gz").endswith(".conllu"):
        return True
    rows = (line.split("\t") for line in lines if line.strip() and not line.startswith("#"))
    cells = next(rows, [""])
    return len(cells) == len(COLUMNS) and bool(_ID.fullmatch(cells[0]))


def column_index(name: str, default: str) -> int:
    """Return the index of the column `name`, or of `default` if the name is empty."""
    name = name.lower() or default
    if name in COLUMNS:
        return COLUMNS.index(name)
    raise BadInput(f"CoNLL-U has no column {name!r}; its columns are: {', '.join(COLUMNS)}")


def read_blocks(source: str, lines: Iterable[tuple[int, str]]) -> Iterator[Block]:
    """Yield the sentences of a file's numbered lines. Raises `BadInput` for a malformed row."""
    block = Block()
    for number, line in lines:
        if not line.strip():
            continue
        comment = line.startswith("#")
        cells = [line] if comment else _cells(source, number, line)
        # Ids say where a sentence starts, so stray or missing blank lines change nothing.
        if block.words and (comment or cells[0] in ("1", "0.1") or cells[0].startswith("1-")):
            yield block
            block = Block()
        block.rows.append(cells)
        if cells[0].isdecimal():  # not a comment, a range (1-2) or an empty node (2.1)
            if int(cells[0]) != len(block.words) + 1:
                expected = len(block.words) + 1
                raise BadInput(f"{source}:{number}: word id {cells[0]} where {expected} is due")
            block.words.append(cells)
            block.numbers.append(number)
    if block.rows:
        yield block


def _cells(source: str, number: int, line: str) -> list[str]:
    cells = [cell.strip(" ") for cell in line.rstrip().split("\t")]
    if len(cells) != len(COLUMNS):
        raise BadInput(
            f"{source}:{number}: a CoNLL-U row has 10 tab-separated columns, not {len(cells)}"
        )
    if not _ID.fullmatch(cells[0]):
        raise BadInput(f"{source}:{number}: {cells[0][:20]!r} is not a CoNLL-U id")
    return cells
