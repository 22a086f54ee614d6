"""The TU format: NAME_A.txt lists the edges of many graphs, and other files say what each is."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recurra.core.errors import BadInput
from recurra.io.files import confined, read_lines

_PART = re.compile(r"(.*)_(A|graph_indicator|(graph|node|edge)_(labels|attributes))\.txt(\.\w+)?")
_BETWEEN = re.compile(r"\s*[,;\s]\s*")

Row = tuple[str, list[str]]  # where it is, and its cells


def files_of(source: str) -> dict[str, Path]:
    """By their part, if `source` is a folder of them, or one of them."""
    if "://" in source or source == "-":
        return {}
    path = Path(source)
    is_folder, named = Path(confined(source)).is_dir(), _PART.fullmatch(path.name)
    if not (is_folder or (named and path.exists())):
        return {}
    folder = path if is_folder else path.parent
    found = [match for one in sorted(folder.iterdir()) if (match := _PART.fullmatch(one.name))]
    names = {named[1]} if named else {match[1] for match in found}
    if len(names) != 1:
        raise BadInput(f"{source} holds {len(names)} sets in the TU format; name one's _A.txt")
    files = {match[2]: folder / match[0] for match in found if match[1] in names}
    for part in {"A", "graph_indicator"} - files.keys():
        raise BadInput(f"{folder} has no {names.pop()}_{part}.txt")
    return files


def read(files: dict[str, Path], encoding: str) -> Iterator[dict[str, Any]]:
    """As node-link objects. The set is undirected if it lists every edge both ways."""
    rows = {part: list(_rows(path, encoding)) for part, path in files.items()}
    owners = [_numbers(row, 1, len(rows["graph_indicator"]))[0] for row in rows["graph_indicator"]]
    pairs = [tuple(_numbers(row, 2, len(owners))) for row in rows["A"]]
    items: dict[str, list[dict[str, Any]]] = {
        "graph": [{} for _ in range(max(owners, default=0))],
        "node": [{"id": number} for number in range(1, len(owners) + 1)],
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
                    item["label"] = ",".join(row[1])
                else:
                    item["value" if kind == "graph" else "attributes"] = _floats(row)
    directed = {*pairs} != {pair[::-1] for pair in pairs}
    graphs: list[dict[str, Any]] = [
        {"directed": directed, "graph": one, "nodes": [], "edges": []} for one in items["graph"]
    ]
    for owner, node in zip(owners, items["node"], strict=True):
        graphs[owner - 1]["nodes"].append(node)
    for (source, target), edge, (place, _) in zip(pairs, items["edge"], rows["A"], strict=True):
        if owners[source - 1] != owners[target - 1]:
            raise BadInput(f"{place}: nodes {source} and {target} are in different graphs")
        if directed or source <= target:
            graphs[owners[source - 1] - 1]["edges"].append(edge)
    return iter(graphs)


def _rows(path: Path, encoding: str) -> Iterator[Row]:
    for number, line in read_lines(name := str(path), encoding):
        if line := line.strip():
            yield f"{name}:{number}", _BETWEEN.split(line)


def _numbers(row: Row, count: int, most: int) -> list[int]:
    place, cells = row
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 12]
    if (
        len(cells) != count
        or len(numbers) != count
        or not 1 <= min(numbers) <= max(numbers) <= most
    ):
        wanted = "two nodes" if count == 2 else "a graph"
        raise BadInput(f"{place}: expected {wanted} from 1 to {most}, found {', '.join(cells):.60}")
    return numbers


def _floats(row: Row) -> list[float | None]:
    try:
        return [value if math.isfinite(value) else None for value in map(float, row[1])]
    except ValueError:
        raise BadInput(f"{row[0]}: expected numbers, found {', '.join(row[1]):.60}") from None
