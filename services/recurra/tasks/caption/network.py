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
    def __init__(self, recipe: CaptionRecipe, places: int, width: int, decoder: Decoder) -> None:
        super().__init__()
        hidden, self.heads = recipe.hidden, decoder.heads
        self.narrow = nn.Sequential(
            BoundedNorm(width), Dropout(recipe.dropout), Hidden(width, hidden)
        )
        self.places, self.norm = nn.Parameter(torch.zeros(places, 1, hidden)), BoundedNorm(hidden)
        self.start = Hidden(hidden, decoder.state_size)
        if self.heads:
            self.keys, self.values = (Hidden(hidden, hidden, bias=False) for _ in range(2))

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        """As the translator's encoder. `x` is [places, batch, width]."""
        x = self.norm(self.narrow(x) + self.places)
        # ReduceSum adds in an order that depends on the batch's shape, and CumSum in turn.
        state = torch.tanh(self.start(x.cumsum(0)[-1:] / lengths[:, None])).squeeze(0)
        if not self.heads:
            return (state,)
        keys, values = (side(x).unflatten(2, (self.heads, -1)) for side in (self.keys, self.values))
        return state, keys * keys.shape[3] ** -0.5, values


class CaptionNetwork(nn.Module):
    def __init__(self, recipe: CaptionRecipe, places: int, width: int, pieces: int) -> None:
        super().__init__()
        self.shape, self.decoder = (places, width), make_decoder(recipe, pieces)
        self.bridge = _Bridge(recipe, places, width, self.decoder)

    def encode(self, x: Tensor, owners: Tensor) -> tuple[Tensor, Memory | None]:
        """For each of `owners`, which are places in the batch."""
        lengths = torch.full((x.shape[1],), len(x), device=x.device)
        state, *seen = self.bridge(x, lengths)
        return state[owners], memory_of([one[:, owners] for one in seen], lengths[owners])

    def graphs(self) -> dict[str, GraphSpec]:
        def sample(_: int, batch: int) -> tuple[Tensor, Tensor]:
            places, width = self.shape
            return torch.randn(places, batch, width), torch.full((batch,), places).int()

        outputs = ["state", "keys", "values"] if self.decoder.heads else ["state"]
        bridge = GraphSpec(
            self.bridge, {"x": {1: "batch"}, "lengths": {0: "batch"}}, outputs, sample
        )
        return {"encoder": bridge, "decoder": search_graph(self.decoder)}
