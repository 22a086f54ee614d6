"""The tagger's network, and its export as a whole-sequence graph or a step graph."""

import torch
from torch import Tensor, nn

from recurra.export.spec import GraphSpec, sample_lengths
from recurra.nn.stack import RecurrentStack
from recurra.tasks.tag.recipe import TagRecipe
from recurra.trainables.word_input import WordInput

_OUTPUTS = ["logits", "label", "score"]


class TagNetwork(nn.Module):
    """Embeddings, a recurrent stack and a linear head.

    With a look-ahead of k, the output at step t + k is the label of word t.
    """

    def __init__(self, recipe: TagRecipe, words: WordInput) -> None:
        super().__init__()
        codec = words.codec
        self.bidirectional, self.width = recipe.bidirectional, codec.width
        self.embedding = words.embedding
        self.dropout = nn.Dropout(recipe.dropout)
        self.stack = RecurrentStack(
            recipe.cell,
            self.embedding.embedding_dim,
            recipe.hidden,
            recipe.layers,
            bidirectional=recipe.bidirectional,
            dropout=recipe.dropout,
            taps=recipe.taps,
            forget_bias=recipe.forget_bias,
        )
        self.head = nn.Linear(self.stack.outputs, len(codec.labels))

    def embed(self, features: Tensor) -> Tensor:
        """Embed feature ids, [time, batch, width], and apply dropout."""
        return self.dropout.forward(self.embedding(features))

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Return the logits of padded sentences, [time, batch, labels]."""
        return self.head.forward(self.dropout(self.stack.whole(self.embed(features), lengths)))

    def graphs(self) -> dict[str, GraphSpec]:
        """Return the graph to export: `whole` if the model is bidirectional, and otherwise
        `step`."""

        def features(time: int, batch: int) -> Tensor:
            shape = (time, batch, self.width)
            return torch.randint(self.embedding.num_embeddings, shape, dtype=torch.int32)

        def padded(time: int, batch: int) -> tuple[Tensor, Tensor]:
            return features(time, batch), sample_lengths(time, batch)

        def with_state(time: int, batch: int) -> tuple[Tensor, Tensor]:
            return features(time, batch), torch.rand(batch, self.stack.state_size) * 2 - 1

        x = {"x": {0: "time", 1: "batch"}}
        if self.bidirectional:
            inputs = {**x, "lengths": {0: "batch"}}
            return {"whole": GraphSpec(_Whole(self), inputs, _OUTPUTS, padded)}
        inputs = {**x, "state": {0: "batch"}}
        return {"step": GraphSpec(_Step(self), inputs, [*_OUTPUTS, "next_state"], with_state)}


def _graph_outputs(logits: Tensor) -> tuple[Tensor, ...]:
    """Return the logits, the likeliest label and its probability."""
    return logits, logits.argmax(-1), logits.softmax(-1).amax(-1)


class _Graph(nn.Module):
    """A view of the network whose `forward` is the graph to export."""

    def __init__(self, network: TagNetwork) -> None:
        super().__init__()
        self.network = network


class _Whole(_Graph):
    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        return _graph_outputs(self.network(x, lengths))


class _Step(_Graph):
    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        y, state = self.network.stack.step(self.network.embed(x), state)
        return *_graph_outputs(self.network.head(y)), state
