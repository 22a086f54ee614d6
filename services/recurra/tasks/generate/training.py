"""Trains a language model by truncated backpropagation through time.

The text is treated as a ring, and each batch slot reads it from one of a set of evenly spaced
positions. A batch takes the next `bptt` tokens of every slot, and starts from the recurrent state
in which the batch before ended.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from recurra.core.errors import BadInput
from recurra.export.spec import GraphSpec
from recurra.metrics.likelihood import PERPLEXITY
from recurra.nn.batching import FEWEST_BATCHES
from recurra.nn.carried import CarriedState
from recurra.nn.losses import head_loss
from recurra.tasks.generate import codec, lines, network
from recurra.tasks.generate.recipe import GenerateRecipe
from recurra.text.subwords import END, UNKNOWN
from recurra.trainables.pretrained import init_word_embedding

_MAX_DEV_TOKENS = 100_000  # for choosing the epoch; the published score takes them all
_DEV_ROW_TOKENS, _DEV_STEPS = 2000, 50

Batch = NDArray[np.int64]  # a row a slot: the slot, its first token's index, and the epoch's step


def _lines(blocks: Sequence[str]) -> list[str]:
    """Split blocks of text into lines, as serving does."""
    return [line for done, rest in map(lines.cut, blocks) for line in (*done, rest) if line]


class GenerateTraining:
    """The `Trainable` of a language model."""

    dev_metric = PERPLEXITY

    def __init__(
        self,
        recipe: GenerateRecipe,
        train: Sequence[str],
        dev: Sequence[str],
        base: Mapping[str, bytes] | None = None,
    ):
        self._recipe, text = recipe, _lines(train)
        self.codec = codec.load(base) if base else codec.fit(text, recipe)
        self._train, self._dev = self._encoded(text), self._encoded(_lines(dev))[:_MAX_DEV_TOKENS]
        size, tokens = len(self.codec.names), len(self._train)
        unknown = float((self._train == UNKNOWN).float().mean())
        if recipe.units == "words" and (unknown > 0.5 or size < 4):
            raise BadInput(
                f"the training text has {size - 2} words that recur, and {unknown:.0%} of it is "
                "unknown; for text with no spaces, use --set units=subwords"
            )
        batch_size = min(recipe.batch_tokens, tokens // FEWEST_BATCHES)
        self._slots = max(1, batch_size // recipe.bptt)
        self.decoder = network.make_network(recipe, size)
        self._carried = CarriedState(self._slots, self.decoder.state_size)
        self.network = nn.ModuleList([self.decoder, self._carried])
        self.summary = f"{tokens:,} tokens of {size:,} {recipe.units}, {unknown:.1%} unknown"
        table, words = self.decoder.embedding.table, self.codec.words()
        self.summary += init_word_embedding(table, words, recipe.vectors, recipe, bool(base))

    def _encoded(self, text: Sequence[str]) -> Tensor:
        ids = chain([END], chain.from_iterable(map(self.codec.encode, text)))
        return torch.from_numpy(np.fromiter(ids, np.int64))

    def batches(self, rng: np.random.Generator) -> list[Batch]:
        tokens, slots, bptt = len(self._train), np.arange(self._slots), self._recipe.bptt
        firsts = rng.integers(tokens) + slots * tokens // len(slots)
        steps = range(math.ceil(tokens / len(slots) / bptt))
        return [np.stack([slots, firsts + n * bptt, np.full_like(slots, n)], 1) for n in steps]

    def loss(self, batch: Batch, device: torch.device) -> Tensor:
        recipe, decoder = self._recipe, self.decoder
        slots, step = torch.tensor(batch[:, 0]), int(batch[0, 2])
        at = torch.tensor(batch[:, 1]) + torch.arange(recipe.bptt + 1)[:, None]
        ids = self._train[at % len(self._train)].to(device)  # [time, batch]
        dropped = torch.rand(ids[:-1].shape, device=device) < recipe.token_dropout
        state = self._carried.before(step, slots)
        y, state = decoder(torch.where(dropped, UNKNOWN, ids[:-1]), state, None)
        self._carried.keep(step, slots, state)
        y, head = decoder.dropout(y).flatten(0, 1), decoder.head
        return head_loss(y, head.weight, head.bias, ids[1:].flatten(), 0.0)

    def dev_score(self, device: torch.device) -> float:
        """Return perplexity."""
        rows = math.ceil(len(self._dev) / _DEV_ROW_TOKENS)
        ids = self._dev[: len(self._dev) // rows * rows].view(rows, -1).T.to(device)
        state, head = torch.zeros(rows, self.decoder.state_size, device=device), self.decoder.head
        nats = 0.0
        for at in range(0, len(ids) - 1, _DEV_STEPS):
            x, targets = ids[:-1][at : at + _DEV_STEPS], ids[1:][at : at + _DEV_STEPS]
            y, state = self.decoder(x, state, None)
            mean = head_loss(y.flatten(0, 1), head.weight, head.bias, targets.flatten(), 0.0)
            nats += float(mean) * x.numel()
        return math.exp(min(nats / ids[1:].numel(), 700))

    def graphs(self) -> dict[str, GraphSpec]:
        return network.graphs(self.decoder)

    def codec_files(self) -> dict[str, bytes]:
        return self.codec.files
