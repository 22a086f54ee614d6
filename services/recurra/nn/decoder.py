"""A recurrent decoder. Training runs it over whole targets, and search a step at a time."""

import torch
from torch import Tensor, nn

from recurra.nn.attention import Memory, attend
from recurra.nn.layers import BoundedNorm, Dropout, Hidden
from recurra.nn.stack import RecurrentStack


class ScaledEmbedding(nn.Module):
    """An embedding table initialised for use as an output layer, scaled and projected for input.

    The scale is that of a recurrent layer's output, so neither dominates their sum.
    A one-hot input times a matrix is a row of that matrix, so it is a table of the full width.
    """

    def __init__(self, size: int, embedding: int, width: int, one_hot: bool = False) -> None:
        super().__init__()
        embedding = width if one_hot else embedding
        self.table = nn.Embedding(size, embedding)
        nn.init.normal_(self.table.weight, std=embedding**-0.5)
        self.widen = nn.Identity() if embedding == width else Hidden(embedding, width, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.widen.forward(self.table(ids) * (self.table.embedding_dim**0.5 / 4))


class _Head(nn.Module):
    """The output layer over the vocabulary. Its weights are an embedding table, maybe tied."""

    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        self.table, self.bias = table, nn.Parameter(torch.zeros(table.num_embeddings))

    @property
    def weight(self) -> Tensor:
        # Its inputs are bounded, so confident logits need rows longer than weight decay leaves.
        return self.table.weight * 2

    def forward(self, y: Tensor) -> Tensor:
        return nn.functional.linear(y, self.weight, self.bias)


class _Block(nn.Module):
    """A recurrent layer and then attention, each with a residual connection.

    Attention is not fed back into the recurrence, so training can use the fused kernels.
    """

    def __init__(self, cell: str, width: int, attention: bool, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.norm, self.stack = BoundedNorm(width), RecurrentStack(cell, width, width, 1)
        if attention:
            self.query = nn.Sequential(BoundedNorm(width), Hidden(width, width, bias=False))
            self.answer = nn.Sequential(nn.Tanh(), Hidden(width, width, bias=False))

    def forward(self, x: Tensor, state: Tensor, memory: Memory | None) -> tuple[Tensor, Tensor]:
        y, state = self.stack.step(self.norm(x), state)
        x = x + self.dropout(y)
        if memory is not None:
            x = x + self.dropout(self.answer(attend(self.query(x), memory)))
        return x, state


class Decoder(nn.Module):
    """A stack of recurrent blocks that predicts the next token.

    With no `heads` it has no attention, and sees its source only through its initial state.
    """

    def __init__(
        self,
        size: int,
        *,
        cell: str,
        embedding: int,
        width: int,
        layers: int,
        heads: int,
        dropout: float,
        tied: bool,
        one_hot: bool = False,
    ) -> None:
        super().__init__()
        self.heads, self.width = heads, width
        self.embedding = ScaledEmbedding(size, embedding, width, one_hot)
        self.dropout = Dropout(dropout)
        blocks = [_Block(cell, width, heads > 0, dropout) for _ in range(layers)]
        self.blocks = nn.ModuleList(blocks)
        self.state_size = sum(block.stack.state_size for block in blocks)
        # The last input's embedding is still in what the blocks give. Without a layer between, a
        # tied head would see it, and favour repeating that token.
        self.finish = nn.Sequential(
            BoundedNorm(width), Hidden(width, embedding), BoundedNorm(embedding)
        )
        tied = tied and not one_hot
        self.head = _Head(
            self.embedding.table if tied else ScaledEmbedding(size, embedding, embedding).table
        )

    def forward(self, ids: Tensor, state: Tensor, memory: Memory | None) -> tuple[Tensor, Tensor]:
        """Return the features that `head` turns into next-token logits, and the next state.

        ids: [time, batch]; state: [batch, state_size]
        """
        x, state = self.read(ids, state, memory)
        return self.finish(x), state

    def read(self, ids: Tensor, state: Tensor, memory: Memory | None) -> tuple[Tensor, Tensor]:
        """Run the embedding and the blocks: `forward` without the final projection, `finish`."""
        x, next_states = self.dropout(self.embedding(ids)), []
        parts = torch.split(state, self.state_size // len(self.blocks), 1)
        for block, part in zip(self.blocks, parts, strict=True):
            x, part = block(x, part, memory)
            next_states.append(part)
        return x, torch.cat(next_states, 1)
