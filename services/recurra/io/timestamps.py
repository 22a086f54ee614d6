"""Parsing a table column of dates and times. Day-month order is decided once for the column."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from dateutil import parser

from recurra.core.errors import BadInput
from recurra.io.numbers import ColumnCells, bad_cell, is_missing, is_number, parse_numbers

_DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})(?!\d)")
_DEFAULT = datetime(2000, 1, 1)  # supplies the fields that a cell leaves out

_OffsetOf = Callable[[str | None, int | None], int]  # dateutil's `tzinfos` callback


def parse_timestamps(
    source: str, column: str, cells: ColumnCells, decimal: str, dates: str
) -> list[float]:
    """Parse a column's cells as Unix times in seconds. Plain numbers are returned unchanged.

    `dates` is "dmy", "mdy" or "auto". A time with no zone is taken as UTC.
    """
    for line, cell in cells:
        if is_missing(cell):
            raise BadInput(f"{source}:{line}: column {column} has no time")
    _, first = cells[0]
    compact = all(re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", cell) for _, cell in cells)
    dotted = _DAY_AND_MONTH.match(first) or re.match(r"\d{4}\.\d\d?\.\d", first)
    if is_number(first) and not (compact or dotted):
        return parse_numbers(source, column, cells, decimal)
    day_first = dates == "dmy" if dates != "auto" else _day_is_first(source, column, cells)
    values, zones = [], set()

    def offset_of(zone: str | None, offset: int | None) -> int:
        """Take a named zone as UTC. Its true offset matters only if the column names two."""
        zones.add(zone if offset is None else None)
        if len(zones - {None}) > 1:
            raise BadInput(f"{source}: column {column} names two time zones; write their offsets")
        return offset or 0

    for line, cell in cells:
        try:
            moment = _parse_datetime(cell, day_first, offset_of)
            values.append((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())
        except (ValueError, ArithmeticError):
            raise bad_cell(source, line, column, cell, "is not a time") from None
    return values


def _day_is_first(source: str, column: str, cells: ColumnCells) -> bool:
    """Infer the order from the first date with a field above 12, or refuse to guess it."""
    dates = [
        (int(match[1]), int(match[2]), line, cell)
        for line, cell in cells
        if (match := _DAY_AND_MONTH.match(cell))
    ]
    for first, second, *_ in dates:
        if max(first, second) > 12:
            return first > 12
    if len({(first, second) for first, second, *_ in dates}) > 1:  # in one day, order is moot
        *_, line, cell = next((date for date in dates if date[0] != date[1]), dates[0])
        raise BadInput(
            f"{source}:{line}: column {column}: {cell!r} may have its day or its month first; "
            "add --set dates=dmy or --set dates=mdy"
        )
    return False


def _parse_datetime(cell: str, day_first: bool, offset_of: _OffsetOf) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(cell)
    if match := _DAY_AND_MONTH.match(cell):
        day, month = match.group(1, 2) if day_first else match.group(2, 1)
        century = ("19" if match[3] >= "69" else "20") if len(match[3]) == 2 else ""
        date = datetime(int(century + match[3]), int(month), int(day))
        cell = f"{date:%Y-%m-%d}{cell[match.end() :]}"
    return parser.parse(cell[:100], default=_DEFAULT, tzinfos=offset_of)
