"""The captioner's network: a bridge from the frozen encoder's vectors, and the decoder."""

import torch
from torch import Tensor, nn

from recurra.export.search import search_graph
from recurra.export.spec import GraphSpec
from recurra.nn.attention import Memory
from recurra.nn.decoder import Decoder
from recurra.nn.layers import BoundedNorm, Dropout, Hidden
from recurra.tasks.caption.recipe import CaptionRecipe
from recurra.trainables.seq2seq import make_decoder, memory_of


class _Bridge(nn.Module):
    """Projects an image's patch vectors to the decoder's initial state, keys and values."""

    def __init__(self, recipe: CaptionRecipe, patches: int, width: int, decoder: Decoder) -> None:
        super().__init__()
        hidden, self.heads = recipe.hidden, decoder.heads
        self.narrow = nn.Sequential(
            BoundedNorm(width), Dropout(recipe.dropout), Hidden(width, hidden)
        )
        # A learned position embedding. Stored weights know it by this name.
        self.places, self.norm = nn.Parameter(torch.zeros(patches, 1, hidden)), BoundedNorm(hidden)
        self.start = Hidden(hidden, decoder.state_size)
        if self.heads:
            self.keys, self.values = (Hidden(hidden, hidden, bias=False) for _ in range(2))

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        """Return what the translator's encoder does, from `x`: [patches, batch, width]."""
        x = self.norm(self.narrow(x) + self.places)
        # ReduceSum adds in an order that depends on the batch's shape, and CumSum in turn.
        state = torch.tanh(self.start(x.cumsum(0)[-1:] / lengths[:, None])).squeeze(0)
        if not self.heads:
            return (state,)
        keys, values = (side(x).unflatten(2, (self.heads, -1)) for side in (self.keys, self.values))
        return state, keys * keys.shape[3] ** -0.5, values


class CaptionNetwork(nn.Module):
    """The trained part of a captioner: the bridge and the decoder."""

    def __init__(self, recipe: CaptionRecipe, patches: int, width: int, target_size: int) -> None:
        super().__init__()
        self.shape, self.decoder = (patches, width), make_decoder(recipe, target_size)
        self.bridge = _Bridge(recipe, patches, width, self.decoder)

    def encode(self, x: Tensor, images: Tensor) -> tuple[Tensor, Memory | None]:
        """Return the decoder's initial state and attention memory for each caption.

        `images` holds the batch index of each caption's image.
        """
        lengths = torch.full((x.shape[1],), len(x), device=x.device)
        state, *keys_and_values = self.bridge(x, lengths)
        by_caption = [one[:, images] for one in keys_and_values]
        return state[images], memory_of(by_caption, lengths[images])

    def graphs(self) -> dict[str, GraphSpec]:
        """Return the graphs to export, by name."""

        def sample(_: int, batch: int) -> tuple[Tensor, Tensor]:
            patches, width = self.shape
            return torch.randn(patches, batch, width), torch.full((batch,), patches).int()

        outputs = ["state", "keys", "values"] if self.decoder.heads else ["state"]
        inputs = {"x": {1: "batch"}, "lengths": {0: "batch"}}
        bridge = GraphSpec(self.bridge, inputs, outputs, sample)
        return {"encoder": bridge, "decoder": search_graph(self.decoder)}
