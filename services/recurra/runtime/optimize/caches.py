"""Copies a rolling cache in the state as few times as possible.

A layer takes its cache from the state, transposes it, appends the new frames, cuts off the oldest
and transposes it back. The frames that stay can go straight from the old state to the new one.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from recurra.runtime.builder import attributes_of
from recurra.runtime.optimize.editable import BATCH, EditableGraph, Shape


class _Cut(NamedTuple):
    """A Slice along one axis."""

    source: str
    axis: int
    start: int
    end: int


class _Cache(NamedTuple):
    """A cache whose oldest frames are its first columns of the state."""

    columns: _Cut
    shape: Shape  # as the state holds it, with the batch first
    order: list[int]  # the permutation to the layer's layout
    axis: int  # that of time, in the layer's layout
    new: str  # the frames that are appended
    joined: str  # the cache with those frames


def run(graph: EditableGraph) -> bool:
    """Rewrite each such cache that goes into the Concat that makes `next_state`."""
    alias = graph.producer("next_state", "Identity")
    last = graph.producer(alias.input[0] if alias else "next_state", "Concat")
    if not last or attributes_of(last)["axis"] != 1:
        return False
    caches = {part: cache for part in last.input if (cache := _find(graph, part))}
    return bool(caches) and graph.rewrite(partial(_rewrite, last.output[0], caches, {}), "Concat")


def _cut(graph: EditableGraph, value: str) -> _Cut | None:
    node = graph.producer(value, "Slice")
    if not node or not all(name in graph.arrays for name in node.input[1:]):
        return None
    bounds, shape = [graph.arrays[name] for name in node.input[1:]], graph.shape(node.input[0])
    if len(bounds) < 3 or bounds[0].size != 1 or not shape:
        return None
    start, end, axis, *step = (int(one.item()) for one in bounds)
    if shape[axis] < 0 or step not in ([], [1]):
        return None
    return _Cut(node.input[0], axis % len(shape), *slice(start, end).indices(shape[axis])[:2])


def _untransposed(graph: EditableGraph, value: str) -> tuple[str, list[int]]:
    if (node := graph.producer(value, "Transpose")) and node.attribute:
        return node.input[0], attributes_of(node)["perm"]
    return value, list(range(len(graph.shape(value))))


def _find(graph: EditableGraph, part: str) -> _Cache | None:
    """Trace one part of the next state back to the old state."""
    flatten = graph.producer(part, "Flatten", "Reshape")
    if not flatten or graph.shape(part)[:1] != (BATCH,) or len(graph.shape(part)) != 2:
        return None
    latest, back = _untransposed(graph, flatten.input[0])
    join = graph.producer(cut.source, "Concat") if (cut := _cut(graph, latest)) else None
    if not cut or not join or len(join.input) != 2:
        return None
    stored, order = _untransposed(graph, join.input[0])
    reshape, shape = graph.producer(stored, "Reshape"), graph.shape(stored)
    columns = _cut(graph, reshape.input[0]) if reshape else None
    if not columns or (columns.source, columns.axis) != ("state", 1) or shape[:1] != (BATCH,):
        return None
    time = order[cut.axis]
    rolls = 0 < cut.start < shape[time] and cut.end == cut.start + shape[time]
    rolls &= cut.end == graph.shape(cut.source)[cut.axis] and math.prod(shape[1:time]) == 1
    if not rolls or np.argsort(order).tolist() != back:
        return None
    return _Cache(columns, shape, order, cut.axis, join.input[1], cut.source)


def _rewrite(
    last: str,
    caches: dict[str, _Cache],
    kept: dict[str, str],
    graph: EditableGraph,
    node: onnx.NodeProto,
) -> str | None:
    """Rebuild the Concat that makes `last`, the next state, or one that extends a cache.

    `kept` gains the columns that stay of each cache, by its `joined`.
    """
    if node.output[0] == last:
        parts = []
        for part in node.input:
            if cache := caches.get(part):
                new = graph.op("Transpose", cache.new, perm=np.argsort(cache.order).tolist())
                parts += [kept[cache.joined], graph.op("Flatten", new, axis=1)]
            else:
                parts.append(part)
        return graph.op("Concat", *parts, axis=1)
    cache = next((one for one in caches.values() if one.joined == node.output[0]), None)
    if cache is None:
        return None
    columns, time, parts = cache.columns, cache.order[cache.axis], []
    frame = math.prod(cache.shape[time + 1 :])
    middle = columns.start + frame * graph.shape(cache.new)[cache.axis]
    for start, end in (columns.start, middle), (middle, columns.end):
        flat = graph.op("Slice", "state", *(graph.constant([one]) for one in (start, end, 1)))
        shape = (*cache.shape[:time], (end - start) // frame, *cache.shape[time + 1 :])
        parts.append(graph.op("Transpose", graph.reshape(flat, shape), perm=cache.order))
    kept[cache.joined] = flat
    return graph.op("Concat", *parts, cache.new, axis=cache.axis)
