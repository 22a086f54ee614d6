"""Parsing a table column of numbers, with either decimal mark and any digit grouping.

The decimal mark is decided once for the whole column.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from recurra.core.errors import BadInput

ColumnCells = Sequence[tuple[int, str]]  # each cell with its line number

_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"})
# Replaces the Unicode minus sign, and drops the spaces and apostrophes that group digits.
_NORMALISE = str.maketrans("−", "-", " \u00a0\u202f'’")
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
_COULD_BE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}(G\d{3})+([.,]\d*)?")  # G stands for the grouping mark


def is_missing(cell: str) -> bool:
    """Return whether the cell is empty, or a usual marker of a missing value such as `NA`."""
    return cell.lower() in _MISSING


def is_number(cell: str) -> bool:
    """Return whether the cell looks like a number, under either decimal mark."""
    return _NUMBER.fullmatch(cell.translate(_NORMALISE)) is not None


def parse_numbers(source: str, column: str, cells: ColumnCells, decimal: str) -> list[float]:
    """Parse a column's cells, with NaN for each that is missing or infinite.

    `decimal` is "point", "comma" or "auto". `source` and `column` name the place in errors.
    """
    with suppress(ValueError):
        if decimal != "comma":
            return [v if math.isfinite(v := float(cell)) else math.nan for _, cell in cells]
    cells = [(line, cell.translate(_NORMALISE)) for line, cell in cells]
    mark = {"point": ".", "comma": ","}.get(decimal) or _decimal_mark(source, column, cells)
    grouping, values = "." if mark == "," else ",", []
    for line, cell in cells:
        try:
            if grouping in cell and not _GROUPED.fullmatch(cell.replace(grouping, "G")):
                raise ValueError(cell)
            plain = cell.replace(grouping, "").replace(",", ".")
            value = math.nan if is_missing(cell) else float(plain)
        except ValueError:
            raise bad_cell(source, line, column, cell, "is not a number") from None
        values.append(value if math.isfinite(value) else math.nan)
    return values


def bad_cell(source: str, line: int, column: str, cell: str, problem: str) -> BadInput:
    """Return an error that shows a cell, where it is, and what is wrong with it."""
    return BadInput(f"{source}:{line}: column {column}: {cell!r:.40} {problem}")


def _decimal_mark(source: str, column: str, cells: ColumnCells) -> str:
    """Infer the decimal mark from the first unambiguous cell. `1,234` alone is refused."""
    if not any("," in cell for _, cell in cells):
        return "."
    for _, cell in cells:
        marks = re.findall("[.,]", cell) if is_number(cell) else []
        if marks and not _COULD_BE_GROUPED.fullmatch(cell):
            if marks.count(marks[-1]) > 1:  # a mark that repeats groups digits
                return "." if marks[0] == "," else ","
            return str(marks[-1])
    line, cell = next((line, cell) for line, cell in cells if "," in cell)
    if not is_number(cell):
        return "."
    raise BadInput(
        f"{source}:{line}: column {column}: {cell!r} may have a decimal comma or be in thousands; "
        "add --set decimal=comma or --set decimal=point"
    )
