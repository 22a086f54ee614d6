"""Estimating the work that chunks of measurements cause, for the tasks on time series."""

import math

from recurra.kinds.chunks import Chunk
from recurra.kinds.tensors import Tensors


def count_rows(chunks: list[Chunk], columns: int) -> int:
    """Return how many rows the chunks hold. Any shape is accepted, since none is validated yet."""
    specs = (spec for chunk in chunks if isinstance(chunk, Tensors) for spec in chunk.layout)
    return sum([math.prod(spec.shape) for spec in specs]) // columns
