"""Reading time series from tables. `docs/forecasting.md` has the rules."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from recurra.core.errors import BadInput
from recurra.io import tables
from recurra.io.files import read_lines
from recurra.io.numbers import is_missing, is_number, parse_numbers
from recurra.io.tables import ROWS_BEFORE_HEADER, Column, Table
from recurra.io.timestamps import parse_timestamps
from recurra.kinds.tensors import Tensors
from recurra.recipes.base import Recipe
from recurra.series.scaling import Doubles

_TIME_NAMES = "date", "time", "timestamp", "datetime", "ds", "month", "day", "year"
_SERIES_NAMES = "series", "series_id", "unique_id", "item_id", "sequence", "sequence_id"
_MOST_COLUMNS = 1024


class SeriesRecipe(Recipe):
    """The recipe keys that say how a table of time series is read."""

    time_column: str = ""
    series_column: str = ""
    dates: Literal["auto", "dmy", "mdy"] = "auto"
    decimal: Literal["auto", "point", "comma"] = "auto"
    gaps: Literal["estimate", "refuse"] = "estimate"
    mixed_precision: bool = False


class Measured(NamedTuple):
    """One series of a table, with its rows evenly spaced in time."""

    name: str
    rows: Doubles  # [rows, columns], with NaN where a value is missing
    label: str = ""


def names_in(text: str) -> list[str]:
    """Split a recipe's comma-separated list of names."""
    return [name.strip() for name in text.split(",") if name.strip()]


def as_tensors(**parts: ArrayLike) -> Tensors:
    """Pack rows of measurements as named float64 tensors."""
    return Tensors.of({name: np.asarray(rows, np.float64) for name, rows in parts.items()})


class SeriesFile:
    """A table of one or more time series, with its time, series and label columns found."""

    def __init__(self, source: str, recipe: SeriesRecipe, label: Column | None = None) -> None:
        self._source, self._recipe = source, recipe
        # No header has this column, so every line comes back as a row and we find the header.
        lines, unmatched = read_lines(source, recipe.encoding), Column(["\0"])
        self._table = table = _with_header(tables.read_table(source, lines, [unmatched]))
        self._time = self._place(Column(_TIME_NAMES, recipe.time_column))
        if not table.rows:
            raise BadInput(f"{source} has no rows of numbers")
        _, (first, *_) = table.rows[0]
        if self._time is None and not is_number(first) and first[:1].isdecimal():
            self._time = 0  # the first column holds dates, whatever its name
        self._series = self._place(Column(_SERIES_NAMES, recipe.series_column))
        self._label = table.find({"label": label})[0] if label else None

    def numeric(self) -> list[str]:
        """Return the names of the measurement columns: those whose cells are mostly numbers."""
        sample = [cells for _, cells in self._table.rows[:: 1 + len(self._table.rows) // 1000]]
        return [
            name
            for at, name in enumerate(self._table.names)
            if name and at not in (self._time, self._series, self._label)
            if 2 * sum(at < len(cells) and is_number(cells[at]) for cells in sample) > len(sample)
        ]

    def has(self, name: str) -> bool:
        """Return whether the file has a column of this name, or `name` is a column number."""
        return Column((), name).named_in(self._table.names) is not None or name.isdecimal()

    def name_of(self, name: str) -> str:
        """Return the header's own spelling of a column that is given by name or number."""
        return self._table.names[self._place(Column((), name)) or 0]

    def read(self, columns: Sequence[str], optional: Iterable[str] = ()) -> list[Measured]:
        """Read `columns` of each series, sorted by time.

        An `optional` column may be absent, or have gaps, whatever the recipe says.
        """
        source, recipe, optional = self._source, self._recipe, set(optional)
        if not 0 < len(columns) <= _MOST_COLUMNS:
            raise BadInput(
                f"{source} has {len(columns)} columns of numbers; 1 to {_MOST_COLUMNS} will do"
            )
        places = [
            None if n in optional and not self.has(n) else self._place(Column((), n))
            for n in columns
        ]
        wanted = [self._series, self._label, self._time, *places]
        lines, (keys, labels, moments, *cells) = self._table.columns(wanted)
        values = np.empty((len(lines), len(columns)))
        for at, (name, column) in enumerate(zip(columns, cells, strict=True)):
            numbered = list(zip(lines, column, strict=True))
            values[:, at] = parse_numbers(source, name, numbered, recipe.decimal)
        for name, gaps in zip(columns, np.isnan(values).T, strict=True):
            if recipe.gaps == "refuse" and name not in optional and gaps.any():
                line = lines[gaps.argmax()]
                raise BadInput(f"{source}:{line}: column {name} has no value, and gaps=refuse")
        times = np.arange(len(lines), dtype=np.float64)
        if self._time is not None:
            name, written = self._table.names[self._time], list(zip(lines, moments, strict=True))
            times[:] = parse_timestamps(source, name, written, recipe.decimal, recipe.dates)
        groups: dict[str, list[int]] = {key: [] for key in keys}
        for row in times.argsort(kind="stable").tolist():
            groups[keys[row]].append(row)
        series = []
        for key, rows in groups.items():
            label = labels[rows[0]]
            if odd := [lines[row] for row in rows if labels[row] not in ("", label)]:
                raise BadInput(f"{source}:{odd[0]}: series {key!r:.40} has two labels")
            spaced = self._evenly_spaced(values[rows], times[rows], [lines[row] for row in rows])
            series.append(Measured(key, spaced, label))
        return series

    def _place(self, column: Column) -> int | None:
        """Return a column's index, preferring an exact match of its name to a loose one."""
        names = self._table.names
        exact = names.index(column.given) if column.given and column.given in names else None
        return column.place(self._source, names, self._table.width) if exact is None else exact

    def _evenly_spaced(self, values: Doubles, times: Doubles, lines: list[int]) -> Doubles:
        """Insert a row of NaN for each time step that is skipped. The step is the median one."""
        if self._time is None or len(values) < 2:
            return values
        with np.errstate(all="ignore"):
            intervals = np.diff(times)
            step = np.sort(intervals)[(len(intervals) - 1) // 2]
            skipped = np.rint(np.fmin(intervals / (step or math.inf), 1e12)).astype(int) - 1
        indices = np.append(0, (skipped.clip(0) + 1).cumsum())
        repeated, refused = ~(intervals > 0), (skipped > 0) & (self._recipe.gaps == "refuse")
        if (bad := repeated | refused | (indices[:-1] + skipped >= 10 * len(values))).any():
            at = bad.argmax()
            where = f"{self._source}:{lines[at + 1]}: column {self._table.names[self._time]}"
            if repeated[at]:
                raise BadInput(
                    f"{where} has the time of line {lines[at]} again; if the file has several "
                    "series, name their column with --set series_column=..."
                )
            reason = "and gaps=refuse" if refused[at] else "leaving mostly gaps"
            raise BadInput(f"{where} skips {skipped[at]:,} steps, {reason}")
        spaced = np.full((indices[-1] + 1, values.shape[1]), np.nan)
        spaced[indices] = values
        return spaced


def _with_header(table: Table) -> Table:
    """Split off the header: the early row with the most words. Without one, number the columns."""
    if table.names:
        return table

    def words(cells: list[str]) -> int:
        return sum(not (c[:1].isdecimal() or is_missing(c) or is_number(c)) for c in cells)

    rows, (_, last) = table.rows, table.rows[-1]
    names = list(map(str, range(1, len(last) + 1)))
    counts = [(words(cells), len(cells) >= len(last)) for _, cells in rows[:ROWS_BEFORE_HEADER]]
    most_words, _ = best = max(counts)
    if most_words > words(last):
        (_, names), *rows = rows[counts.index(best) :]
        _, below = rows[0] if rows else (0, [])
        if words(below) > words(last) and not any(map(is_number, below)):
            del rows[0]  # a row of units
    if not any(is_number(cell) for _, cells in rows for cell in cells):
        raise BadInput(f"{table.source} has no rows of numbers")
    return Table(table.source, names, rows, len(names))


def read_live(
    source: str, recipe: SeriesRecipe, columns: Sequence[str], optional: Sequence[str]
) -> Iterator[list[float]]:
    """Yield each row of a pipe as it arrives, after a header. Rows are taken as evenly spaced."""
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
        if any(cells):
            ((_, picked),) = Table(source, names, [(number, cells)], len(names)).pick(places)
            yield [
                parse_numbers(source, name, [(number, cell)], recipe.decimal)[0]
                for name, cell in zip(columns, picked, strict=True)
            ]
