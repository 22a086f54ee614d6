"""Exporting an attention decoder as the graph for one step of beam search."""

import torch
from torch import Tensor, nn

from recurra.export.spec import GraphSpec
from recurra.nn.attention import PADDING, Memory
from recurra.nn.decoder import Decoder


def search_graph(decoder: Decoder) -> GraphSpec:
    """Describe a decoder's step graph, which also ranks each hypothesis's next tokens.

    A row is a hypothesis. `spread` [widest beam, sources] lists each source's rows, so that they
    can share its keys and values, and `collect` maps that layout back to rows.
    """

    def sample(length: int, sources: int) -> tuple[torch.Tensor, ...]:
        widest, rows = 3, 2 * sources + 1
        owner = torch.arange(rows).sub(1).clamp(min=0) // 2  # the first source has 3 rows
        first = torch.searchsorted(owner, torch.arange(sources))
        spread = (first + torch.arange(widest)[:, None]).clamp(max=rows - 1)
        collect = (torch.arange(rows) - first[owner]) * sources + owner
        state = torch.rand(rows, decoder.state_size) * 2 - 1
        step = torch.randint(len(decoder.head.bias), (rows,)), state, spread
        if not decoder.heads:
            return step
        shape = sources, decoder.heads, length, decoder.width // decoder.heads
        padding = torch.zeros(sources, 1, 1, length)
        padding[0, ..., length // 2 + 1 :] = PADDING
        keys = torch.randn(shape).transpose(2, 3).contiguous() / 8
        return *step, collect, keys, torch.randn(shape), padding

    rows, along = {0: "rows"}, {0: "sources", 3: "length"}
    inputs = {"ids": rows, "state": rows, "spread": {0: "widest", 1: "sources"}}
    if decoder.heads:
        values = {0: "sources", 2: "length"}
        inputs |= {"collect": rows, "keys": along, "values": values, "padding": along}
    module = (_AttendingStep if decoder.heads else _PlainStep)(decoder)
    return GraphSpec(module, inputs, ["best_scores", "best_ids", "next_state"], sample)


class _Step(nn.Module):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder

    def best(
        self, ids: Tensor, state: Tensor, count: int, memory: Memory | None
    ) -> tuple[Tensor, ...]:
        """Run one step. Return the top `count` log probabilities, their ids, and the state."""
        y, state = self.decoder(ids.unsqueeze(0), state, memory)
        scores, best = self.decoder.head(y).squeeze(0).log_softmax(-1).topk(count)
        return scores, best, state


class _PlainStep(_Step):
    """The step of a decoder with no attention. It reads only the beam's width from `spread`."""

    def forward(self, ids: Tensor, state: Tensor, spread: Tensor) -> tuple[Tensor, ...]:
        return self.best(ids, state, spread.shape[0], None)


class _AttendingStep(_Step):
    """The step of a decoder that attends to its source."""

    def forward(
        self,
        ids: Tensor,
        state: Tensor,
        spread: Tensor,
        collect: Tensor,
        keys: Tensor,
        values: Tensor,
        padding: Tensor,
    ) -> tuple[Tensor, ...]:
        return self.best(
            ids, state, spread.shape[0], Memory(keys, values, padding, spread, collect)
        )
