"""Reading tables as people save them: with any usual separator, a header or none, or as JSON Lines.

Every reader of rows and columns finds its separator, header and columns here.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile, islice
from operator import itemgetter
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.io.files import Line

SAMPLE_ROWS = 1000
ROWS_BEFORE_HEADER = 10
_SEPARATORS = "\t;|,"  # the least likely in text come first
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_LONGEST_HEADER = 100_000

csv.field_size_limit(2**31 - 1)

Cells = tuple[int, list[str]]  # a row's line number, and its cells


class Column(NamedTuple):
    """A column that a reader wants, and the ways to recognise it."""

    usual: Sequence[str]  # the names that it goes by, best first
    given: str = ""  # by the user: a name, or a number from 1

    def named_in(self, names: Sequence[str]) -> int | None:
        """Return the column's index in a header, ignoring case and punctuation, or None."""
        present = list(map(_normalised, names))
        choices = [self.given] if self.given and not self.given.isdecimal() else self.usual
        return next((present.index(n) for n in map(_normalised, choices) if n in present), None)

    def place(self, source: str, names: Sequence[str], width: int) -> int | None:
        """Return the column's index, by the user's number or name or else by a usual name.

        Return None if the user gave neither and no usual name is there. Raise `BadInput` if the
        user gave one that the table lacks.
        """
        place = int(self.given) - 1 if self.given.isdecimal() else self.named_in(names)
        if self.given and (place is None or not 0 <= place < width):
            known = ", ".join(names[:width]) or f"1 to {width}"
            raise BadInput(f"{source} has no column {self.given!r}; its columns are: {known:.200}")
        return place


class Table(NamedTuple):
    """A file's rows as cells of text, with its header if it has one."""

    source: str
    names: list[str]  # empty if there is no header
    rows: list[Cells]  # without the blank ones
    width: int
    ragged: bool = False  # whether a row may have more than `width` cells
    lacking: Mapping[int, int] = {}  # for a column, the first line whose object has no such key

    def find(self, columns: Mapping[str, Column]) -> list[int]:
        """Return the index of each column, or raise `BadInput` if one is missing."""
        indices = []
        for key, column in columns.items():
            if (index := column.place(self.source, self.names, self.width)) is None:
                first = self.names or self.rows[0][1]
                key = next((k for k, c in columns.items() if c.named_in(first) is None), key)
                raise BadInput(
                    f"{self.source} needs a header with the {key} column "
                    f"({', '.join(columns[key].usual)}), or --set {key}_column=NAME; it starts "
                    f"{', '.join(first)!r:.100}"
                )
            if index in self.lacking:
                where = f"{self.source}:{self.lacking[index]}"
                raise BadInput(f"{where}: expected an object with {self.names[index]!r}")
            indices.append(index)
        return indices

    def pick(self, indices: Sequence[int | None]) -> Iterator[Cells]:
        """Yield each row's line number and its cells at `indices`. None gives an empty cell."""
        numbers, columns = self.columns(indices)
        return zip(numbers, map(list, zip(*columns, strict=True)), strict=True)

    def columns(self, indices: Sequence[int | None]) -> tuple[list[int], list[list[str]]]:
        """Return the rows' line numbers, and the whole column at each of `indices`."""
        needed, width = 1 + max(place or 0 for place in indices), self.width
        numbers, rows = (list(map(itemgetter(part), self.rows)) for part in (0, 1))
        if not all(needed <= length <= width for length in set(map(len, rows))):
            for number, cells in self.rows:
                if len(cells) < needed or (any(cells[width:]) and not self.ragged):
                    raise BadInput(
                        f"{self.source}:{number}: expected {max(needed, width)} columns, "
                        f"found {len(cells)}"
                    )
        return numbers, [
            [""] * len(rows) if place is None else list(map(itemgetter(place), rows))
            for place in indices
        ]


def read_table(source: str, lines: Iterable[Line], columns: Iterable[Column]) -> Table:
    """Parse lines as a table, detecting its format, separator and header.

    The header is the first line that names all the `columns`. Anything above it is a title.
    """
    lines, columns = list(dropwhile(lambda line: not line[1].strip(), lines)), list(columns)
    if not lines:
        raise BadInput(f"{source} is empty")
    if re.match(r'\s*\{\s*"', lines[0][1]):
        return _json_lines(source, lines)
    if re.match(r"\s*\[\s*(\{|$)", lines[0][1]):
        raise BadInput(f"{source} is one JSON array; save it as JSON Lines, an object a line")
    for index, (_, line) in enumerate(lines[:ROWS_BEFORE_HEADER]):
        for mark in _SEPARATORS:
            names = split_line(line[:_LONGEST_HEADER], mark)
            if is_header(names, columns):
                return Table(source, names, _rows(source, lines[index + 1 :], mark), len(names))
    lines = lines[lines[0][1].startswith("sep=") :]  # Excel's note
    separator = find_separator(line for _, line in lines) or "\t"
    if not (rows := _rows(source, lines, separator)):
        raise BadInput(f"{source} is empty")
    width = usual_width([cells[: _used_width(cells)] for _, cells in rows[:SAMPLE_ROWS]])
    return Table(source, [], rows, width, ragged=separator == "\t")


def find_separator(lines: Iterable[str], marks: str = _SEPARATORS) -> str | None:
    """Return the separator that most lines contain, or None unless over half do."""
    sample = list(islice(filter(str.strip, lines), SAMPLE_ROWS))
    counts = {mark: sum(mark in line for line in sample) for mark in marks}
    # Beside any other that nearly all have, commas are likelier to be text or decimal marks.
    nearly_all = (mark for mark in marks if counts[mark] >= 0.9 * max(counts.values()))
    best = "\t" if counts["\t"] > len(sample) / 2 else next(nearly_all)
    return best if counts[best] > len(sample) / 2 else None


def split_line(line: str, separator: str) -> list[str]:
    """Split one line into cells, honouring CSV quotes."""
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def is_header(cells: Sequence[str], columns: Sequence[Column]) -> bool:
    """Return whether the cells name every column, by a usual name or the user's.

    A column that is given by number may have any name, if another is given by name.
    """
    named = [c for c in columns if not c.given.isdecimal()]
    wanted = named if any(column.given for column in named) else columns
    return all(
        column.named_in(cells) is not None or Column(column.usual).named_in(cells) is not None
        for column in wanted
    )


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    """Return the commonest number of cells in a row, and at least 2."""
    return max(2, Counter(map(len, rows)).most_common(1)[0][0])


def _normalised(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower() or name


def _used_width(cells: list[str]) -> int:
    """Return the number of cells up to the last that is not empty."""
    return max(place for place, cell in enumerate(cells, 1) if cell)


def _rows(source: str, lines: Sequence[Line], separator: str) -> list[Cells]:
    """Split lines into rows of stripped cells, dropping blank rows."""
    rows = _tsv(source, lines) if separator == "\t" else _csv(source, lines, separator)
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in rows)
    return [row for row in stripped if any(row[1])]


def _csv(source: str, lines: Sequence[Line], separator: str) -> list[Cells]:
    texts = (line + "\n" for _, line in lines)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    rows, at = [], 0
    try:
        for cells in reader:
            rows.append((lines[at][0], cells))
            at = reader.line_num
    except csv.Error as error:
        raise BadInput(f"{source}:{lines[at][0]}: {error}; check the quotes") from error
    return rows


def _tsv(source: str, lines: Sequence[Line]) -> list[Cells]:
    """Split lines at tabs, removing only the quotes that a spreadsheet would have added.

    In such files a quote is usually text, and may be unpaired. But a spreadsheet wraps a whole
    column, or the cells that hold a tab, a line break, or quotes, which it doubles.
    """
    rows = [(number, line.split("\t")) for number, line in lines if line.strip()]
    if len({len(cells) for _, cells in rows}) > 1:
        with suppress(BadInput):
            wrapped = [row for row in _csv(source, lines, "\t") if any(row[1])]
            if len({len(cells) for _, cells in wrapped}) == 1:
                return wrapped
    bare = {at for _, cells in rows for at, c in enumerate(cells) if c and not QUOTED.fullmatch(c)}
    for _, cells in rows:
        for at, cell in enumerate(cells):
            if QUOTED.fullmatch(cell) and (at not in bare or '""' in cell[1:-1]):
                cells[at] = cell[1:-1].replace('""', '"')
    return rows


def _json_lines(source: str, lines: Sequence[Line]) -> Table:
    """Read one JSON object a line. The columns are the keys of the first objects."""
    objects = []
    for number, line in lines:
        try:
            # A number stays as it is written, so 1.0 is the label that it is in a CSV file.
            row = json.loads(line.strip() or "{}", parse_float=str, parse_int=str)
            json.dumps(row, ensure_ascii=False).encode()
            if not isinstance(row, dict):
                raise ValueError("it is not in braces")
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{source}:{number}: not one JSON object a line: {error}") from None
        if row:
            objects.append((number, row))
    names = list({name: None for _, row in objects[:SAMPLE_ROWS] for name in row})
    rows = [(number, [_json_cell(row.get(name)) for name in names]) for number, row in objects]
    lacking = {
        at: n for at, name in enumerate(names) for n, row in objects[::-1] if name not in row
    }
    return Table(source, names, rows, len(names), lacking=lacking)


def _json_cell(value: object) -> str:
    """Return a JSON value as a cell's text. A list of one value counts as that value."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)
