"""Tables with named columns, as people save them: CSV with any usual separator, or JSON Lines."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, dropwhile, islice

from recurra.core.errors import BadInput
from recurra.core.files import read_lines

_ROWS_BEFORE_HEADER = 10
_SEPARATORS = "\t,;|"
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')

Line = tuple[int, str]
Row = tuple[int, dict[str, str]]


def read_table(
    source: str, required: Mapping[str, Sequence[str]], optional: Sequence[str] = ()
) -> Iterator[Row]:
    """Each row's line number and cells.

    `required` gives, for each key of a row, the names that its column may go by, best first. An
    `optional` column goes by its key, and is "" where the file lacks it.
    """
    columns = {**required, **{name: (name,) for name in optional}}
    lines = dropwhile(lambda line: not line[1].strip(), read_lines(source))
    head = list(islice(lines, _ROWS_BEFORE_HEADER))
    if not head:
        raise BadInput(f"{source} is empty")
    if head[0][1].lstrip().startswith("{"):
        return _objects(source, chain(head, lines), columns, required)
    for index, (_, line) in enumerate(head):
        for separator in _SEPARATORS:
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            places = _places(names, columns)
            if places.keys() >= required.keys():
                rows = _split(source, chain(head[index + 1 :], lines), separator, len(names))
                return _named(source, rows, len(names), places, columns)
    raise BadInput(
        f"{source} needs a header with {_wanted(required)}; it starts {head[0][1]!r:.80}"
    )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


def _places(names: Sequence[str], columns: Mapping[str, Sequence[str]]) -> dict[str, int]:
    present = list(map(_plain, names))
    return {
        key: present.index(name)
        for key, choices in columns.items()
        for name in map(_plain, reversed(choices))
        if name in present
    }


def _wanted(required: Mapping[str, Sequence[str]]) -> str:
    return " and ".join(f"the {key} ({', '.join(names)})" for key, names in required.items())


def _split(
    source: str, lines: Iterator[Line], separator: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    for number, line in lines:
        cells = line.split(separator)
        if '"' not in line:
            yield number, cells
        elif separator == "\t" and len(cells) == width:
            # Between tabs, a quote that does not wrap its whole cell is text, and may be unpaired.
            yield number, [c[1:-1].replace('""', '"') if _QUOTED.fullmatch(c) else c for c in cells]
        else:
            texts = (text + "\n" for _, text in chain([(number, line)], lines))
            reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                yield number, next(reader)
            except csv.Error as error:
                raise BadInput(f"{source}:{number}: {error}; check the quotes") from error


def _named(
    source: str,
    rows: Iterator[tuple[int, list[str]]],
    width: int,
    places: Mapping[str, int],
    columns: Mapping[str, object],
) -> Iterator[Row]:
    for number, cells in rows:
        cells = [cell.strip() for cell in cells]
        if not any(cells):
            continue
        if any(cells[width:]) or len(cells) <= max(places.values()):
            raise BadInput(f"{source}:{number}: expected {width} columns, found {len(cells)}")
        yield number, {key: cells[places[key]] if key in places else "" for key in columns}


def _objects(
    source: str,
    lines: Iterator[Line],
    columns: Mapping[str, Sequence[str]],
    required: Mapping[str, Sequence[str]],
) -> Iterator[Row]:
    names: list[str] = []
    places: dict[str, int] = {}
    for number, line in lines:
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{source}:{number}: not one JSON object a line: {error}") from None
        if isinstance(row, dict) and list(row) != names:
            names, places = list(row), _places(list(row), columns)
        if not isinstance(row, dict) or not places.keys() >= required.keys():
            raise BadInput(f"{source}:{number}: expected an object with {_wanted(required)}")
        cells = {key: row[names[places[key]]] if key in places else None for key in columns}
        yield number, {key: "" if cell is None else str(cell) for key, cell in cells.items()}
