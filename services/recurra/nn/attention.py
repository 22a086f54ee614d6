"""Multi-head attention over an encoder's memory."""

from typing import NamedTuple

import torch
from torch import Tensor


class Memory(NamedTuple):
    """The encoder's keys and values. A source is held once, however many hypotheses read it."""

    keys: Tensor  # [sources, heads, head_width, length]
    values: Tensor  # [sources, heads, length, head_width]
    padding: Tensor  # [sources, 1, 1, length]: 0, or far below 0 past a source's end
    # Under search, the batch is the hypotheses of all sources end to end, for one step.
    spread: Tensor | None = None  # [widest, sources]: each source's rows, repeated to fill
    collect: Tensor | None = None  # [rows]: each row's index in `spread`, flattened


PADDING = -1e9  # added to the attention logits of padded positions


def attend(queries: Tensor, memory: Memory) -> Tensor:
    """Apply dot-product attention to `queries`, [time, batch, width], giving the same shape.

    The encoder has already scaled the keys.
    """
    if memory.spread is not None:
        queries = queries.squeeze(0)[memory.spread]
    heads, head_width = memory.keys.shape[1:3]
    queries = torch.unflatten(queries, 2, (heads, head_width)).permute(1, 2, 0, 3)
    weights = torch.softmax(queries @ memory.keys + memory.padding, -1)
    context = (weights @ memory.values).permute(2, 0, 1, 3)
    if memory.collect is not None:
        return context.reshape(-1, heads * head_width).index_select(0, memory.collect).unsqueeze(0)
    return context.flatten(2)
