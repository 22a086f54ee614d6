"""The classifier's network, and the two graphs that it can be served as."""

from typing import Any

import torch
from torch import Tensor, nn

from recurra.export.spec import GraphSpec, sample_lengths
from recurra.nn.layers import Dropout
from recurra.nn.stack import RecurrentStack
from recurra.tasks.classify.recipe import PoolingRecipe

_FAR_BELOW = 1e30  # any output


class ClassifyNetwork(nn.Module):
    """Embeddings, a recurrent stack, pooling over time and a linear head."""

    def __init__(self, recipe: PoolingRecipe, embedding: Any, width: int, classes: int) -> None:
        """An item has `width` features: ids, or numbers if the `embedding` is a linear layer."""
        super().__init__()
        self.bidirectional, self.pooling = recipe.bidirectional, recipe.pooling
        self.embedding = embedding
        self.width, self._numeric = width, isinstance(embedding, nn.Linear)
        self.dropout = Dropout(recipe.dropout)
        self.stack = RecurrentStack(
            recipe.cell,
            self.embedding.out_features if self._numeric else self.embedding.embedding_dim,
            recipe.hidden,
            recipe.layers,
            bidirectional=recipe.bidirectional,
            dropout=recipe.dropout,
            taps=recipe.taps,
        )
        self.head = nn.Linear(self.stack.outputs, classes)

    def embed(self, features: Tensor) -> Tensor:
        # Bounded, so that the first layer's product can be int8.
        return self.dropout.forward(torch.tanh(self.embedding(features)))

    def logits(self, x: Tensor, lengths: Tensor) -> Tensor:
        """[batch, classes] from embeddings."""
        y = self.stack.each_layer(x, lengths)[-1]
        real = (torch.arange(y.shape[0], device=y.device)[:, None] < lengths)[..., None]
        if self.pooling == "max":
            pooled = (y + (real.to(y.dtype) - 1) * _FAR_BELOW).amax(0)
        elif self.pooling == "mean":
            # ReduceSum adds in an order that depends on the batch's shape, and CumSum in turn.
            pooled = _at_end(y.cumsum(0), lengths) / lengths[:, None]
        else:
            half = self.stack.outputs // 2 if self.bidirectional else self.stack.outputs
            pooled = _at_end(y[..., :half], lengths)
            pooled = torch.cat([pooled, y[0, :, half:]], 1) if self.bidirectional else pooled
        return self.head.forward(self.dropout(pooled))

    def graphs(self) -> dict[str, GraphSpec]:
        def features(time: int, batch: int) -> Tensor:
            shape = (time, batch, self.width)
            if self._numeric:
                return torch.randn(shape)
            return torch.randint(self.embedding.num_embeddings, shape, dtype=torch.int32)

        def padded(time: int, batch: int) -> tuple[Tensor, Tensor]:
            return features(time, batch), sample_lengths(time, batch)

        def with_state(time: int, batch: int) -> tuple[Tensor, Tensor]:
            return features(time, batch), torch.rand(batch, sum(_Step.parts(self)))

        x = {"x": {0: "time", 1: "batch"}}
        if self.bidirectional:
            inputs = {**x, "lengths": {0: "batch"}}
            return {"whole": GraphSpec(_Whole(self), inputs, ["logits"], padded)}
        inputs = {**x, "state": {0: "batch"}}
        return {"step": GraphSpec(_Step(self), inputs, ["logits", "next_state"], with_state)}


def _at_end(y: Tensor, lengths: Tensor) -> Tensor:
    return y.gather(0, (lengths.long() - 1)[None, :, None].expand(1, *y.shape[1:])).squeeze(0)


class _Whole(nn.Module):
    def __init__(self, network: ClassifyNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        return (self.network.logits(self.network.embed(x), lengths),)


class _Step(nn.Module):
    """The state holds what has been pooled so far, and from how many words. The logits are those
    after the last step: [1, batch, classes]."""

    def __init__(self, network: ClassifyNetwork) -> None:
        super().__init__()
        self.network = network

    @staticmethod
    def parts(network: ClassifyNetwork) -> list[int]:
        return [network.stack.state_size, network.stack.outputs, 1]

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        state, pooled, count = torch.split(state, self.parts(network), 1)
        y, state = network.stack.step(network.embed(x), state)
        after = count + x.shape[0]
        if network.pooling == "max":  # with no words yet, -1: the least that an output can be
            pooled = torch.maximum(pooled + (count.clamp(max=1) - 1), y.amax(0))
        elif network.pooling == "mean":
            pooled = pooled + (y - pooled).sum(0) / after
        else:
            pooled = y[-1]
        return network.head(pooled.unsqueeze(0)), torch.cat([state, pooled, after], 1)
