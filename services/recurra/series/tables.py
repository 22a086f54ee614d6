"""Tables of measurements in time. `docs/forecasting.md` has the rules."""

import math
import statistics
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Literal, NamedTuple

from recurra.core.errors import BadInput
from recurra.io import tables
from recurra.io.files import read_lines
from recurra.io.numbers import is_missing, is_number, parse_numbers
from recurra.io.tables import ROWS_BEFORE_HEADER, Column, Table
from recurra.io.timestamps import parse_timestamps
from recurra.kinds.tensors import Spec, Tensors
from recurra.recipes.base import Recipe

_TIME_NAMES = "date", "time", "timestamp", "datetime", "ds", "month", "day", "year"
_SERIES_NAMES = "series", "series_id", "unique_id", "item_id", "sequence", "sequence_id"
_MOST_COLUMNS = 1024

Row = tuple[float, ...]  # NaN where a value is missing


class SeriesRecipe(Recipe):
    time_column: str = ""
    series_column: str = ""
    dates: Literal["auto", "dmy", "mdy"] = "auto"
    decimal: Literal["auto", "point", "comma"] = "auto"
    gaps: Literal["estimate", "refuse"] = "estimate"
    mixed_precision: bool = False


class Measured(NamedTuple):
    """One series, evenly spaced."""

    name: str
    rows: list[Row]
    label: str = ""


def names_in(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def as_tensors(**parts: Sequence[Row]) -> Tensors:
    parts = {name: rows for name, rows in parts.items() if rows}
    layout = tuple(Spec(name, "float64", (len(rows), len(rows[0]))) for name, rows in parts.items())
    values = list(chain.from_iterable(chain.from_iterable(parts.values())))
    return Tensors(layout, struct.pack(f"<{len(values)}d", *values))


class SeriesFile:
    def __init__(self, source: str, recipe: SeriesRecipe, label: Column | None = None) -> None:
        self._source, self._recipe = source, recipe
        self._table = table = _with_header(
            tables.read_table(source, read_lines(source, recipe.encoding), [Column(["\0"])])
        )
        self._time = self._place(Column(_TIME_NAMES, recipe.time_column))
        if not table.rows:
            raise BadInput(f"{source} has no rows of numbers")
        first = table.rows[0][1][0]
        if self._time is None and not is_number(first) and first[:1].isdecimal():
            self._time = 0  # under any other name
        self._series = self._place(Column(_SERIES_NAMES, recipe.series_column))
        self._label = table.find({"label": label})[0] if label else None

    def numeric(self) -> list[str]:
        """The columns of measurements: those in which most cells are numbers."""
        sample, taken = (
            self._table.rows[:: 1 + len(self._table.rows) // 1000],
            {self._time, self._series, self._label},
        )
        return [
            name
            for at, name in enumerate(self._table.names)
            if name
            and at not in taken
            and 2 * sum(is_number("".join(cells[at : at + 1])) for _, cells in sample) > len(sample)
        ]

    def has(self, name: str) -> bool:
        return Column((), name).named_in(self._table.names) is not None or name.isdecimal()

    def name_of(self, name: str) -> str:
        """As the file spells it."""
        return self._table.names[self._place(Column((), name)) or 0]

    def read(self, columns: Sequence[str], optional: Iterable[str] = ()) -> list[Measured]:
        """An `optional` column may be absent, or have gaps, whatever the recipe says."""
        source, recipe, optional = self._source, self._recipe, set(optional)
        if not 0 < len(columns) <= _MOST_COLUMNS:
            raise BadInput(
                f"{source} has {len(columns)} columns of numbers; 1 to {_MOST_COLUMNS} will do"
            )
        places = [
            None if n in optional and not self.has(n) else self._place(Column((), n))
            for n in columns
        ]
        lines, (keys, labels, moments, *cells) = self._table.columns(
            [self._series, self._label, self._time, *places]
        )
        values = [
            parse_numbers(source, n, list(zip(lines, one, strict=True)), recipe.decimal)
            for n, one in zip(columns, cells, strict=True)
        ]
        for name, column in zip(columns, values, strict=True) if recipe.gaps == "refuse" else ():
            if name not in optional and (
                gaps := [at for at, v in zip(lines, column, strict=True) if v != v]
            ):
                raise BadInput(f"{source}:{gaps[0]}: column {name} has no value, and gaps=refuse")
        times = list(map(float, range(len(lines))))
        if self._time is not None:
            name, written = self._table.names[self._time], list(zip(lines, moments, strict=True))
            times = parse_timestamps(source, name, written, recipe.decimal, recipe.dates)
        groups = defaultdict(list)
        rows = zip(times, lines, labels, zip(*values, strict=True), strict=True)
        for key, row in zip(keys, rows, strict=True):
            groups[key].append(row)
        return [self._evenly(key, sorted(group)) for key, group in groups.items()]

    def _place(self, column: Column) -> int | None:
        names = self._table.names
        exact = names.index(column.given) if column.given and column.given in names else None
        return column.place(self._source, names, self._table.width) if exact is None else exact

    def _evenly(self, key: str, group: list[tuple[float, int, str, Row]]) -> Measured:
        """With an empty row for each time that is skipped."""
        if odd := [line for _, line, label, _ in group if label and label != group[0][2]]:
            raise BadInput(f"{self._source}:{odd[0]}: series {key!r:.40} has two labels")
        if self._time is None or len(group) < 2:
            return Measured(key, [one[3] for one in group], group[0][2])
        where = f"column {self._table.names[self._time]}"
        step = statistics.median_low([b[0] - a[0] for a, b in pairwise(group)])
        rows, empty = [group[0][3]], (math.nan,) * len(group[0][3])
        for (before, earlier, *_), (time, line, _, row) in pairwise(group):
            if not time > before:
                raise BadInput(
                    f"{self._source}:{line}: {where} has the time of line {earlier} again; if the "
                    "file has several series, name their column with --set series_column=..."
                )
            skipped = round(min((time - before) / (step or math.inf), 1e12)) - 1
            if skipped > 0 and self._recipe.gaps == "refuse":
                raise BadInput(
                    f"{self._source}:{line}: {where} skips {skipped:,} steps, and gaps=refuse"
                )
            if len(rows) + skipped > 10 * len(group):
                raise BadInput(
                    f"{self._source}:{line}: {where} skips {skipped:,} steps, leaving mostly gaps"
                )
            rows += [*[empty] * skipped, row]
        return Measured(key, rows, group[0][2])


def _with_header(table: Table) -> Table:
    """It is the early row with the most words. With none, columns go by their number."""
    if table.names:
        return table

    def words(cells: list[str]) -> int:
        return sum(
            not (cell[:1].isdecimal() or is_missing(cell) or is_number(cell)) for cell in cells
        )

    rows, last = table.rows, table.rows[-1][1]
    counts = [(words(cells), len(cells) >= len(last)) for _, cells in rows[:ROWS_BEFORE_HEADER]]
    at = counts.index(max(counts)) if max(counts)[0] > words(last) else -1
    names = rows[at][1] if at >= 0 else list(map(str, range(1, len(last) + 1)))
    rows = rows[at + 1 :]
    if rows and at >= 0 and words(rows[0][1]) > words(last) and not any(map(is_number, rows[0][1])):
        del rows[0]  # the units
    if not any(is_number(cell) for _, cells in rows for cell in cells):
        raise BadInput(f"{table.source} has no rows of numbers")
    return Table(table.source, names, rows, len(names))


def read_live(
    source: str, recipe: SeriesRecipe, columns: Sequence[str], optional: Sequence[str]
) -> Iterator[Row]:
    """Each row of a pipe as it comes, after a header. The rows are taken to be evenly spaced."""
    lines = ((number, line) for number, line in read_lines(source, recipe.encoding) if line.strip())
    _, header = next(lines, (0, ""))
    separator = tables.find_separator([header]) or "\t"
    names = tables.split_line(header, separator)
    places = [
        None
        if name in optional and Column((), name).named_in(names) is None
        else Column((), name).place(source, names, len(names))
        for name in columns
    ]
    for number, line in lines:
        cells = [cell.strip() for cell in tables.split_line(line, separator)]
        for _, picked in Table(source, names, [(number, cells)] * any(cells), len(names)).pick(
            places
        ):
            yield tuple(
                parse_numbers(source, name, [(number, cell)], recipe.decimal)[0]
                for name, cell in zip(columns, picked, strict=True)
            )
