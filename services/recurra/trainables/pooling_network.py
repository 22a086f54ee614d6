"""The network of a sequence classifier, and the two graphs that it can be exported as."""

from typing import Any

import torch
from torch import Tensor, nn

from recurra.export.spec import GraphSpec, sample_lengths
from recurra.nn.layers import Dropout
from recurra.nn.stack import RecurrentStack
from recurra.recipes.pooling import PoolingRecipe

_PADDING_PENALTY = 1e30  # subtracted from padding, so that max pooling never picks it


class ClassifyNetwork(nn.Module):
    """Embeddings, a recurrent stack, pooling over time and a linear head."""

    def __init__(self, recipe: PoolingRecipe, embedding: Any, width: int, classes: int) -> None:
        """Each step has `width` features: ids, or numbers if `embedding` is a linear layer."""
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
        """Embed features of shape [time, batch, width]."""
        # Bounded, so that the first layer's product can be int8.
        return self.dropout.forward(torch.tanh(self.embedding(features)))

    def logits(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Return logits [batch, classes] for padded embeddings [time, batch, embedding]."""
        y = self.stack.each_layer(x, lengths)[-1]
        is_real = (torch.arange(y.shape[0], device=y.device)[:, None] < lengths)[..., None]
        if self.pooling == "max":
            pooled = (y + (is_real.to(y.dtype) - 1) * _PADDING_PENALTY).amax(0)
        elif self.pooling == "mean":
            # CumSum adds in sequence, whereas ReduceSum's order depends on the batch's shape.
            pooled = _last_step(y.cumsum(0), lengths) / lengths[:, None]
        else:
            half = self.stack.outputs // 2 if self.bidirectional else self.stack.outputs
            pooled = _last_step(y[..., :half], lengths)
            pooled = torch.cat([pooled, y[0, :, half:]], 1) if self.bidirectional else pooled
        return self.head.forward(self.dropout(pooled))

    def graphs(self) -> dict[str, GraphSpec]:
        """Describe the graph to export: `whole` if bidirectional, and otherwise `step`."""

        def features(time: int, batch: int) -> Tensor:
            shape = (time, batch, self.width)
            if self._numeric:
                return torch.randn(shape)
            return torch.randint(self.embedding.num_embeddings, shape, dtype=torch.int32)

        def padded(time: int, batch: int) -> tuple[Tensor, Tensor]:
            return features(time, batch), sample_lengths(time, batch)

        def with_state(time: int, batch: int) -> tuple[Tensor, Tensor]:
            return features(time, batch), torch.rand(batch, sum(_Step.state_widths(self)))

        x = {"x": {0: "time", 1: "batch"}}
        if self.bidirectional:
            inputs = {**x, "lengths": {0: "batch"}}
            return {"whole": GraphSpec(_Whole(self), inputs, ["logits"], padded)}
        inputs = {**x, "state": {0: "batch"}}
        return {"step": GraphSpec(_Step(self), inputs, ["logits", "next_state"], with_state)}


def _last_step(y: Tensor, lengths: Tensor) -> Tensor:
    """Return each sequence's last unpadded step: [time, batch, width] to [batch, width]."""
    return y.gather(0, (lengths.long() - 1)[None, :, None].expand(1, *y.shape[1:])).squeeze(0)


class _Whole(nn.Module):
    """The graph that classifies whole padded sequences."""

    def __init__(self, network: ClassifyNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        return (self.network.logits(self.network.embed(x), lengths),)


class _Step(nn.Module):
    """The graph that advances a one-way classifier by some steps.

    Its logits are those after the last step: [1, batch, classes].
    """

    def __init__(self, network: ClassifyNetwork) -> None:
        super().__init__()
        self.network = network

    @staticmethod
    def state_widths(network: ClassifyNetwork) -> list[int]:
        """Return the widths of the recurrent state, the pooled outputs and the step count."""
        return [network.stack.state_size, network.stack.outputs, 1]

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        state, pooled, count = torch.split(state, self.state_widths(network), 1)
        y, state = network.stack.step(network.embed(x), state)
        next_count = count + x.shape[0]
        if network.pooling == "max":  # the maximum starts at -1, the least that an output can be
            pooled = torch.maximum(pooled + (count.clamp(max=1) - 1), y.amax(0))
        elif network.pooling == "mean":
            pooled = pooled + (y - pooled).sum(0) / next_count
        else:
            pooled = y[-1]
        return network.head(pooled.unsqueeze(0)), torch.cat([state, pooled, next_count], 1)
