"""A graph as NetworkX's `node_link_data` writes it."""

from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

import orjson

from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_GRAPH_EDGES, MAX_GRAPH_NODES

_id, _ENDS = itemgetter("id"), (itemgetter("source"), itemgetter("target"))


class Graph(NamedTuple):
    nodes: list[dict[str, Any]]
    edges: list[dict[str, Any]]
    sources: list[int]  # each edge's places in `nodes`
    targets: list[int]
    directed: bool
    multigraph: bool  # if not, an edge that is listed again replaces the first
    attributes: dict[str, Any]

    def text(self) -> str:
        kinds = {"directed": self.directed, "multigraph": self.multigraph}
        return orjson.dumps(kinds | {"nodes": self.nodes, "edges": self.edges}).decode()


def loads(text: str) -> Any:
    try:
        return orjson.loads(text)
    except ValueError as error:
        raise BadInput(f"a graph is node-link JSON, and this is not JSON: {error}") from None


def graph_of(value: Any) -> Graph:
    given = value if isinstance(value, dict) else {}
    nodes, edges = given.get("nodes"), given.get("edges", given.get("links"))
    kinds = given.get("directed", False), given.get("multigraph", False)
    if not (isinstance(nodes, list) and isinstance(edges, list) and nodes):
        raise BadInput("a graph is an object with a list of `nodes`, not empty, and one of `edges`")
    if not all(isinstance(kind, bool) for kind in kinds):
        raise BadInput("`directed` and `multigraph` are true or false")
    if len(nodes) > MAX_GRAPH_NODES or len(edges) > MAX_GRAPH_EDGES:
        raise TooLarge(
            f"a graph has {len(nodes):,} nodes and {len(edges):,} edges; the limits are "
            f"{MAX_GRAPH_NODES:,} and {MAX_GRAPH_EDGES:,}"
        )
    try:
        places = dict(zip(map(_id, nodes), count()))
        sources, targets = (list(map(places.__getitem__, map(end, edges))) for end in _ENDS)
    except (KeyError, TypeError):
        places = {}
    if len(places) != len(nodes):
        sources, targets = _one_by_one(nodes, edges)
    attributes = given.get("graph")
    attributes = attributes if isinstance(attributes, dict) else {}
    return tuple.__new__(Graph, (nodes, edges, sources, targets, *kinds, attributes))


def _one_by_one(nodes: list[Any], edges: list[Any]) -> tuple[list[int], list[int]]:
    """It finds what is wrong, and takes ids that are lists, as a grid's are."""
    places: dict[str, int] = {}
    for place, node in enumerate(nodes):
        if not (isinstance(node, dict) and "id" in node):
            raise BadInput(f"node {place + 1} is not an object with an `id`")
        if places.setdefault(repr(node["id"]), place) != place:
            raise BadInput(f"two nodes have the id {node['id']!r:.60}")
    ends: tuple[list[int], list[int]] = [], []
    for number, edge in enumerate(edges, 1):
        for key, found in zip(("source", "target"), ends, strict=True):
            if not (isinstance(edge, dict) and key in edge):
                raise BadInput(f"edge {number} is not an object with a `{key}`")
            if repr(edge[key]) not in places:
                raise BadInput(f"edge {number} has the {key} {edge[key]!r:.60}, which is no node")
            found.append(places[repr(edge[key])])
    return ends
