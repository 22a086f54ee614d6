"""What the series tasks share when they estimate their work."""

import math

from recurra.kinds.chunks import Chunk
from recurra.kinds.tensors import Tensors


def count_rows(chunks: list[Chunk], columns: int) -> int:
    """How many rows the chunks hold. It accepts any shape, since they have not been checked."""
    specs = (spec for chunk in chunks if isinstance(chunk, Tensors) for spec in chunk.layout)
    return sum([math.prod(spec.shape) for spec in specs]) // columns
