"""Reading the TUDataset format: NAME_A.txt lists many graphs' edges, and other files the rest."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from recurra.core.errors import BadInput
from recurra.io.files import confined, read_lines

_FILE_NAME = re.compile(
    r"(.*)_(A|graph_indicator|(graph|node|edge)_(labels|attributes))\.txt(\.\w+)?"
)
_SEPARATOR = re.compile(r"\s*[,;\s]\s*")


class Row(NamedTuple):
    """One line of a TU file."""

    place: str  # FILE:LINE
    cells: list[str]


def files_of(source: str) -> dict[str, Path]:
    """Return a dataset's files by part, such as `A` or `node_labels`.

    `source` is its folder or one of its files. For any other source the result is empty.
    """
    if "://" in source or source == "-":
        return {}
    path = Path(source)
    is_folder, named = Path(confined(source)).is_dir(), _FILE_NAME.fullmatch(path.name)
    if not (is_folder or (named and path.exists())):
        return {}
    folder = path if is_folder else path.parent
    found = [match for one in sorted(folder.iterdir()) if (match := _FILE_NAME.fullmatch(one.name))]
    names = {named[1]} if named else {match[1] for match in found}
    if len(names) != 1:
        raise BadInput(f"{source} holds {len(names)} sets in the TU format; name one's _A.txt")
    files = {match[2]: folder / match[0] for match in found if match[1] in names}
    for part in {"A", "graph_indicator"} - files.keys():
        raise BadInput(f"{folder} has no {names.pop()}_{part}.txt")
    return files


def read(files: dict[str, Path], encoding: str) -> Iterator[dict[str, Any]]:
    """Return the graphs as node-link objects, undirected if every edge is listed both ways."""
    rows = {part: list(_rows(path, encoding)) for part, path in files.items()}
    graph_ids = [
        _parse_ids(row, 1, len(rows["graph_indicator"]))[0] for row in rows["graph_indicator"]
    ]
    pairs = [tuple(_parse_ids(row, 2, len(graph_ids))) for row in rows["A"]]
    items: dict[str, list[dict[str, Any]]] = {
        "graph": [{} for _ in range(max(graph_ids, default=0))],
        "node": [{"id": number} for number in range(1, len(graph_ids) + 1)],
        "edge": [{"source": source, "target": target} for source, target in pairs],
    }
    for kind, own in items.items():
        for part in filter(rows.__contains__, (f"{kind}_labels", f"{kind}_attributes")):
            if len(rows[part]) != len(own):
                raise BadInput(
                    f"{files[part]} has {len(rows[part]):,} rows for {len(own):,} {kind}s"
                )
            for item, row in zip(own, rows[part], strict=True):
                if part.endswith("labels"):
                    item["label"] = ",".join(row.cells)
                else:
                    item["value" if kind == "graph" else "attributes"] = _parse_floats(row)
    directed = {*pairs} != {pair[::-1] for pair in pairs}
    graphs: list[dict[str, Any]] = [
        {"directed": directed, "graph": one, "nodes": [], "edges": []} for one in items["graph"]
    ]
    for graph_id, node in zip(graph_ids, items["node"], strict=True):
        graphs[graph_id - 1]["nodes"].append(node)
    for (source, target), edge, (place, _) in zip(pairs, items["edge"], rows["A"], strict=True):
        if graph_ids[source - 1] != graph_ids[target - 1]:
            raise BadInput(f"{place}: nodes {source} and {target} are in different graphs")
        if directed or source <= target:
            graphs[graph_ids[source - 1] - 1]["edges"].append(edge)
    return iter(graphs)


def _rows(path: Path, encoding: str) -> Iterator[Row]:
    for number, line in read_lines(name := str(path), encoding):
        if line := line.strip():
            yield Row(f"{name}:{number}", _SEPARATOR.split(line))


def _parse_ids(row: Row, count: int, max_id: int) -> list[int]:
    """Parse a row of exactly `count` ids, each from 1 to `max_id`."""
    place, cells = row
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 12]
    if not (len(cells) == len(numbers) == count and 1 <= min(numbers) <= max(numbers) <= max_id):
        wanted = "two nodes" if count == 2 else "a graph"
        raise BadInput(
            f"{place}: expected {wanted} from 1 to {max_id}, found {', '.join(cells):.60}"
        )
    return numbers


def _parse_floats(row: Row) -> list[float | None]:
    """Parse a row of numbers, with None for any that is not finite."""
    try:
        return [value if math.isfinite(value) else None for value in map(float, row.cells)]
    except ValueError:
        raise BadInput(f"{row.place}: expected numbers, found {', '.join(row.cells):.60}") from None
