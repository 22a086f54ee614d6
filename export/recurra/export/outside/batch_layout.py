"""Where the streams of a batch lie in a tensor, and the nodes that put them somewhere else."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra.export.compare import gap
from recurra.runtime.builder import Builder
from recurra.runtime.session import Array

# Looser than the check of the finished graph: a wrong layout errs by far more than rounding does.
_TOLERANCE = 1e-2


class BatchLayout(NamedTuple):
    """The axis that holds the batch. It is laid out as [outer, batch, the rest]."""

    axis: int
    outer: int = 1


class Traced(NamedTuple):
    """One value of a graph, as each stream computes it alone and as the batch does."""

    alone: list[Any]
    batched: Any
    per_stream: bool  # whether it depends on the streams' data, and not just on their shapes
    layout: BatchLayout | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that it has for one stream, or () if it is no tensor."""
        return self.alone[0].shape if isinstance(self.alone[0], np.ndarray) else ()


def find_layout(alone: Sequence[Array], batched: Array) -> BatchLayout | None:
    """Return how `batched` holds each stream's own tensor, or None if it does not."""
    shape, streams = alone[0].shape, len(alone)
    if batched.ndim != len(shape) or any(one.shape != shape for one in alone):
        return None
    grown = [axis for axis, size in enumerate(shape) if batched.shape[axis] != size]
    if len(grown) != 1 or batched.shape[axis := grown[0]] != streams * shape[axis]:
        return None
    for outer in (one for one in range(1, shape[axis] + 1) if shape[axis] % one == 0):
        split = [one.reshape(*shape[:axis], outer, -1) for one in alone]
        wanted = np.stack(split, axis + 1).reshape(batched.shape)
        with np.errstate(all="ignore"):
            if gap(np.nan_to_num(batched), np.nan_to_num(wanted)) <= _TOLERANCE:
                return BatchLayout(axis, outer)
    return None


def scaled_sizes(b: Builder, sizes: str, rank: int, axis: int, batch_size: str) -> str:
    """Build a list of `rank` sizes in which that of `axis` is multiplied by the batch size."""
    chosen = b.constant(np.arange(rank) == axis)
    return b.op("Mul", sizes, b.op("Where", chosen, batch_size, b.constant([1])))


def can_place(value: Traced, axis: int, fixed_shapes: bool) -> bool:
    """Return whether `place_batch` can put the value's batch on `axis`."""
    if value.layout is None:
        return not value.per_stream and np.shape(value.batched) == value.shape
    return fixed_shapes or value.layout == BatchLayout(axis) or _swaps(value, axis)


def _swaps(value: Traced, axis: int) -> bool:
    """Return whether the batch has an axis to itself, and would have `axis` to itself too."""
    return value.layout is not None and value.shape[value.layout.axis] == value.shape[axis] == 1


def place_batch(b: Builder, name: str, value: Traced, axis: int, batch_size: str) -> str:
    """Build the value with its batch outermost on `axis`. A constant is repeated."""
    shape, rank = value.shape, len(value.shape)
    if value.layout is None:
        return b.op("Tile", name, scaled_sizes(b, b.constant([1] * rank), rank, axis, batch_size))
    if value.layout == BatchLayout(axis):
        return name
    source, outer = value.layout
    if _swaps(value, axis):
        order = list(range(rank))
        order[source], order[axis] = axis, source
        return b.op("Transpose", name, perm=order)
    split = [*shape[:source], outer, -1, shape[source] // outer, *shape[source + 1 :]]
    order = [at for at in range(rank + 2) if at != source + 1]
    order.insert(axis + (axis > source), source + 1)
    moved = b.op("Transpose", b.op("Reshape", name, b.constant(split)), perm=order)
    return b.op("Reshape", moved, b.constant([*shape[:axis], -1, *shape[axis + 1 :]]))
