"""Batching graphs as their disjoint union."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from recurra.core.errors import BadInput
from recurra.runtime.session import Array
from recurra.tasks.graph.features import encode
from recurra.tasks.graph.node_link import Graph
from recurra.tasks.graph.recipe import Fitted


class Union(NamedTuple):
    """Several encoded graphs as one, with a message in each direction along every edge.

    A message's first feature is 1 along a directed edge, -1 against it, and 0 if undirected. A
    node's first feature is the log of its degree, shifted to be near 0 for the common degree of
    two.
    """

    nodes: Array  # [nodes, features]
    sizes: Array  # the number of nodes in each graph
    senders: Array  # [messages]
    receivers: Array
    edges: Array  # [messages, features]


def union_of(graphs: Sequence[Graph], fitted: Fitted) -> Union:
    """Encode the graphs as one batch."""
    nodes, edges, sources, targets, directed, multigraph, _attributes = zip(*graphs, strict=True)
    for kind in {graph.directed for graph in graphs if graph.edges}.difference(fitted.directed):
        raise BadInput(f"the model learned from no {'un' * (not kind)}directed graph")
    sizes, counts = np.array(list(map(len, nodes))), list(map(len, edges))
    offsets = np.repeat(np.cumsum(sizes) - sizes, counts)
    first, second = (
        np.fromiter(chain.from_iterable(side), np.int64, len(offsets)) + offsets
        for side in (sources, targets)
    )
    one_way = np.repeat(directed, counts)
    features = encode(list(chain.from_iterable(edges)), fitted.edges, "edge")
    features[:, 0] = one_way

    # An edge that is listed again replaces the first, except in a multigraph, whose edges all get
    # keys of their own.
    low = np.where(one_way, first, np.minimum(first, second))
    keys = low * sizes.sum() + first + second - low
    keys = np.where(np.repeat(multigraph, counts), ~np.arange(len(keys)), keys)
    if not np.diff(np.sort(keys)).all():
        kept = ~np.unique(keys[::-1], return_index=True)[1]  # the last of each
        first, second, features = first[kept], second[kept], features[kept]

    features = np.concatenate([features, features])  # for the messages in each direction
    features[len(first) :, 0] *= -1
    x = encode(list(chain.from_iterable(nodes)), fitted.nodes, "node")
    senders = np.append(first, second)
    x[:, 0] = 3 * np.log2(1 + np.bincount(senders, minlength=len(x))) - 5
    return Union(x, sizes, senders, np.append(second, first), features)


def joined(parts: Sequence[Union]) -> Union:
    """Concatenate encoded batches into one."""
    nodes, sizes, senders, receivers, edges = map(np.concatenate, zip(*parts, strict=True))
    counts = np.array([len(part.nodes) for part in parts])
    offsets = np.repeat(np.cumsum(counts) - counts, [len(part.senders) for part in parts])
    return Union(nodes, sizes, senders + offsets, receivers + offsets, edges)
