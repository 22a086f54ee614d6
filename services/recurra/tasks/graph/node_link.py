"""Parsing and validating a graph in node-link JSON, as NetworkX's `node_link_data` writes it."""

from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

import orjson

from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_GRAPH_EDGES, MAX_GRAPH_NODES

_id, _ENDS = itemgetter("id"), (itemgetter("source"), itemgetter("target"))


class Graph(NamedTuple):
    """A validated graph. Each node and edge is a dictionary of its attributes."""

    nodes: list[dict[str, Any]]
    edges: list[dict[str, Any]]
    sources: list[int]  # each edge's ends, as indices into `nodes`
    targets: list[int]
    directed: bool
    multigraph: bool  # if not, an edge that is listed again replaces the first
    attributes: dict[str, Any]

    def text(self) -> str:
        """Return the graph as node-link JSON for a model, without the graph's own attributes."""
        kinds = {"directed": self.directed, "multigraph": self.multigraph}
        return orjson.dumps(kinds | {"nodes": self.nodes, "edges": self.edges}).decode()


def loads(text: str) -> Any:
    """Parse JSON, or raise `BadInput`."""
    try:
        return orjson.loads(text)
    except ValueError as error:
        raise BadInput(f"a graph is node-link JSON, and this is not JSON: {error}") from None


def graph_of(value: Any) -> Graph:
    """Validate a parsed node-link object, and resolve its edges' ends to node indices."""
    given = value if isinstance(value, dict) else {}
    nodes, edges = given.get("nodes"), given.get("edges", given.get("links"))
    directed, multigraph = given.get("directed", False), given.get("multigraph", False)
    if not (isinstance(nodes, list) and isinstance(edges, list) and nodes):
        raise BadInput("a graph is an object with a list of `nodes`, not empty, and one of `edges`")
    if not (isinstance(directed, bool) and isinstance(multigraph, bool)):
        raise BadInput("`directed` and `multigraph` are true or false")
    if len(nodes) > MAX_GRAPH_NODES or len(edges) > MAX_GRAPH_EDGES:
        raise TooLarge(
            f"a graph has {len(nodes):,} nodes and {len(edges):,} edges; the limits are "
            f"{MAX_GRAPH_NODES:,} and {MAX_GRAPH_EDGES:,}"
        )
    try:
        indices = dict(zip(map(_id, nodes), count()))
        sources, targets = (list(map(indices.__getitem__, map(end, edges))) for end in _ENDS)
    except (KeyError, TypeError):
        indices = {}
    if len(indices) != len(nodes):
        sources, targets = _edge_ends_slowly(nodes, edges)
    attributes = given.get("graph")
    attributes = attributes if isinstance(attributes, dict) else {}
    return Graph(nodes, edges, sources, targets, directed, multigraph, attributes)


def _edge_ends_slowly(nodes: list[Any], edges: list[Any]) -> tuple[list[int], list[int]]:
    """Resolve the edges' ends one at a time, where the fast path has failed.

    This reports what is wrong, and accepts ids that are lists, as a grid's are.
    """
    indices: dict[str, int] = {}
    for index, node in enumerate(nodes):
        if not (isinstance(node, dict) and "id" in node):
            raise BadInput(f"node {index + 1} is not an object with an `id`")
        if indices.setdefault(repr(node["id"]), index) != index:
            raise BadInput(f"two nodes have the id {node['id']!r:.60}")
    ends: tuple[list[int], list[int]] = [], []
    for number, edge in enumerate(edges, 1):
        for key, found in zip(("source", "target"), ends, strict=True):
            if not (isinstance(edge, dict) and key in edge):
                raise BadInput(f"edge {number} is not an object with a `{key}`")
            if repr(edge[key]) not in indices:
                raise BadInput(f"edge {number} has the {key} {edge[key]!r:.60}, which is no node")
            found.append(indices[repr(edge[key])])
    return ends
