"""A column's cells as numbers or times, however they are spelled. A column has one spelling."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from dateutil import parser

from recurra.core.errors import BadInput

Cells = Sequence[tuple[int, str]]  # each with its line's number

_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"})
_GROUPING = str.maketrans("−", "-", " \u00a0\u202f'’")
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
_COULD_BE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}(G\d{3})+([.,]\d*)?")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})(?!\d)")
_DEFAULT = datetime(2000, 1, 1)


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.translate(_GROUPING)) is not None


def numbers(source: str, column: str, cells: Cells, decimal: str) -> list[float]:
    """NaN where one is missing or infinite. `decimal` is "point", "comma" or "auto"."""
    with suppress(ValueError):
        if decimal != "comma":
            return [v if math.isfinite(v := float(cell)) else math.nan for _, cell in cells]
    cells = [(line, cell.translate(_GROUPING)) for line, cell in cells]
    mark = {"point": ".", "comma": ","}.get(decimal) or _decimal_mark(source, column, cells)
    grouping, values = ",."[mark == ","], []
    for line, cell in cells:
        try:
            if grouping in cell and not _GROUPED.fullmatch(cell.replace(grouping, "G")):
                raise ValueError(cell)
            value = (
                math.nan
                if is_missing(cell)
                else float(cell.replace(grouping, "").replace(",", "."))
            )
        except ValueError:
            raise BadInput(
                f"{source}:{line}: column {column}: {cell!r:.40} is not a number"
            ) from None
        values.append(value if math.isfinite(value) else math.nan)
    return values


def _decimal_mark(source: str, column: str, cells: Cells) -> str:
    if not any("," in cell for _, cell in cells):
        return "."
    for _, cell in cells:
        marks = re.findall("[.,]", cell) if is_number(cell) else []
        if marks and not _COULD_BE_GROUPED.fullmatch(cell):
            return ",."[marks[0] == ","] if marks.count(marks[-1]) > 1 else str(marks[-1])
    line, cell = next(one for one in cells if "," in one[1])
    if not is_number(cell):
        return "."
    raise BadInput(
        f"{source}:{line}: column {column}: {cell!r} may have a decimal comma or be in thousands; "
        "add --set decimal=comma or --set decimal=point"
    )


def times(source: str, column: str, cells: Cells, decimal: str, dates: str) -> list[float]:
    """In seconds, or as they are if they are numbers. `dates` is "dmy", "mdy" or "auto"."""
    for line, cell in cells:
        if is_missing(cell):
            raise BadInput(f"{source}:{line}: column {column} has no time")
    compact = all(re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", cell) for _, cell in cells)
    dotted = _DAY_AND_MONTH.match(cells[0][1]) or re.match(r"\d{4}\.\d\d?\.\d", cells[0][1])
    if is_number(cells[0][1]) and not (compact or dotted):
        return numbers(source, column, cells, decimal)
    day_first = dates == "dmy" if dates != "auto" else _day_is_first(source, column, cells)
    values, zones = [], set()

    def offset_of(zone: str | None, offset: int | None) -> int:
        """A zone's name has no sure offset, which matters only if there are two."""
        zones.add(zone if offset is None else None)
        if len(zones - {None}) > 1:
            raise BadInput(f"{source}: column {column} names two time zones; write their offsets")
        return offset or 0

    for line, cell in cells:
        try:
            moment = _moment(cell, day_first, offset_of)
            values.append((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())
        except (ValueError, ArithmeticError):
            raise BadInput(
                f"{source}:{line}: column {column}: {cell!r:.40} is not a time"
            ) from None
    return values


def _day_is_first(source: str, column: str, cells: Cells) -> bool:
    parts = [
        (int(m[1]), int(m[2]), line, cell)
        for line, cell in cells
        if (m := _DAY_AND_MONTH.match(cell))
    ]
    for first, second, _, _ in parts:
        if max(first, second) > 12:
            return first > 12
    if len({part[:2] for part in parts}) > 1:  # within one day, it changes nothing
        *_, line, cell = next((part for part in parts if part[0] != part[1]), parts[0])
        raise BadInput(
            f"{source}:{line}: column {column}: {cell!r} may have its day or its month first; "
            "add --set dates=dmy or --set dates=mdy"
        )
    return False


def _moment(cell: str, day_first: bool, offset_of: Any) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(cell)
    if match := _DAY_AND_MONTH.match(cell):
        day, month = match.group(1, 2) if day_first else match.group(2, 1)
        century = ("19" if match[3] >= "69" else "20") if len(match[3]) == 2 else ""
        date = datetime(int(century + match[3]), int(month), int(day))
        cell = f"{date:%Y-%m-%d}{cell[match.end() :]}"
    return parser.parse(cell[:100], default=_DEFAULT, tzinfos=offset_of)
