"""The translator's network: a bidirectional encoder, and the decoder that reads it."""

import torch
from torch import Tensor, nn

from recurra.export.search import search_graph
from recurra.export.spec import GraphSpec, sample_lengths
from recurra.nn.attention import Memory
from recurra.nn.decoder import Decoder, ScaledEmbedding
from recurra.nn.layers import BoundedNorm, Dropout, Hidden
from recurra.nn.stack import RecurrentStack
from recurra.tasks.translate.recipe import TranslateRecipe
from recurra.trainables.seq2seq import make_decoder, memory_of


class Encoder(nn.Module):
    """Residual bidirectional layers over the source's subwords."""

    def __init__(self, recipe: TranslateRecipe, size: int, decoder: Decoder) -> None:
        super().__init__()
        width, depth = recipe.hidden, recipe.encoder_layers
        self.size, self.heads = size, decoder.heads
        self.embedding = ScaledEmbedding(size, recipe.embedding, width, recipe.one_hot)
        self.dropout = Dropout(recipe.dropout)
        self.norms = nn.ModuleList(BoundedNorm(width) for _ in range(depth + 1))
        self.stacks = nn.ModuleList(
            RecurrentStack(recipe.cell, width, width // 2, 1, bidirectional=True)
            for _ in range(depth)
        )
        self.bridge = Hidden(width, decoder.state_size)
        if self.heads:
            self.keys, self.values = (Hidden(width, width, bias=False) for _ in range(2))

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        """Return the decoder's initial state, [batch, size], and for attention the keys and values,
        [time, batch, heads, head_width]."""
        x = self.dropout(self.embedding(x))
        for norm, stack in zip(self.norms, self.stacks, strict=False):
            assert isinstance(stack, RecurrentStack)
            x = x + self.dropout(stack.each_layer(norm(x), lengths)[0])
        x = self.norms[-1](x)
        # Where each direction has read the whole sentence.
        forward, backward = x.chunk(2, -1)
        last = forward.gather(0, (lengths.long() - 1)[None, :, None].expand(1, *forward.shape[1:]))
        state = torch.tanh(self.bridge(torch.cat([last, backward[:1]], -1))).squeeze(0)
        if not self.heads:
            return (state,)
        x = x * (torch.arange(x.shape[0], device=x.device)[:, None] < lengths)[..., None]
        keys, values = (side(x).unflatten(2, (self.heads, -1)) for side in (self.keys, self.values))
        return state, keys * keys.shape[3] ** -0.5, values


class TranslateNetwork(nn.Module):
    """The encoder and the decoder, which are trained together and exported as a graph each."""

    def __init__(self, recipe: TranslateRecipe, source_size: int, target_size: int) -> None:
        super().__init__()
        self.decoder = make_decoder(recipe, target_size)
        self.encoder = Encoder(recipe, source_size, self.decoder)

    def encode(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, Memory | None]:
        """Return the decoder's initial state and attention memory for padded sources."""
        state, *keys_and_values = self.encoder(ids, lengths)
        return state, memory_of(keys_and_values, lengths)

    def graphs(self) -> dict[str, GraphSpec]:
        """Return the graphs to export, by name."""

        def padded(time: int, batch: int) -> tuple[Tensor, Tensor]:
            return torch.randint(self.encoder.size, (time, batch)), sample_lengths(time, batch)

        inputs = {"x": {0: "time", 1: "batch"}, "lengths": {0: "batch"}}
        outputs = ["state", "keys", "values"] if self.decoder.heads else ["state"]
        encoder = GraphSpec(self.encoder, inputs, outputs, padded)
        return {"encoder": encoder, "decoder": search_graph(self.decoder)}
