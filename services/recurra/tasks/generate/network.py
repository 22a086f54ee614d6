"""The language model's network, which is a decoder with no source.

It is served as two graphs, so that reading a prompt costs no product with the vocabulary, and
scoring makes that product for many steps at once.
"""

import torch
from torch import Tensor, nn

from recurra.export.spec import GraphSpec
from recurra.nn.decoder import Decoder
from recurra.tasks.generate.recipe import GenerateRecipe


def make_network(recipe: GenerateRecipe, size: int) -> Decoder:
    """Build the recipe's network, for a vocabulary of `size` tokens."""
    return Decoder(
        size,
        cell=recipe.cell,
        embedding=recipe.embedding,
        width=recipe.hidden,
        layers=recipe.layers,
        heads=0,
        dropout=recipe.dropout,
        tied=recipe.tied_embeddings,
        one_hot=recipe.one_hot,
    )


def graphs(decoder: Decoder) -> dict[str, GraphSpec]:
    """Return the graphs to export: the recurrent `step`, and the `head` over the vocabulary."""

    def steps(time: int, batch: int) -> tuple[Tensor, Tensor]:
        ids = torch.randint(len(decoder.head.bias), (time, batch))
        return ids, torch.rand(batch, decoder.state_size) * 2 - 1

    def outputs(time: int, batch: int) -> tuple[Tensor]:
        return (torch.randn(batch, decoder.width),)

    inputs = {"x": {0: "time", 1: "batch"}, "state": {0: "batch"}}
    return {
        "step": GraphSpec(_Step(decoder), inputs, ["y", "next_state"], steps),
        "head": GraphSpec(_Head(decoder), {"y": {0: "batch"}}, ["scores"], outputs),
    }


class _Graph(nn.Module):
    """A view of the decoder whose `forward` is the graph to export."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder


class _Step(_Graph):
    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        return self.decoder.read(x, state, None)


class _Head(_Graph):
    def forward(self, y: Tensor) -> tuple[Tensor, ...]:
        # With three axes it exports as MatMul, which the runtime can make int8, and not as Gemm.
        logits = self.decoder.head(self.decoder.finish(y.unsqueeze(0)))
        return (logits.squeeze(0).log_softmax(-1),)
