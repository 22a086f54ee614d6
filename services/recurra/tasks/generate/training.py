"""The language model's side of training: truncated backpropagation through time.

The text is a ring, read at evenly spaced places. Each batch takes the next `bptt` tokens from every
place, and starts from the state that the batch before left there.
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

Batch = NDArray[np.int64]  # a line for each place: its number, its first token, the epoch's step


def _lines(blocks: Sequence[str]) -> list[str]:
    return [line for done, rest in map(lines.cut, blocks) for line in (*done, rest) if line]


class GenerateTraining:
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
        most = min(recipe.batch_tokens, tokens // FEWEST_BATCHES)
        self._places = max(1, most // recipe.bptt)
        self.decoder = network.make_network(recipe, size)
        self._carried = CarriedState(self._places, self.decoder.state_size)
        self.network = nn.ModuleList([self.decoder, self._carried])
        self.summary = f"{tokens:,} tokens of {size:,} {recipe.units}, {unknown:.1%} unknown"
        self.summary += init_word_embedding(
            self.decoder.embedding.table, self.codec.words(), recipe.vectors, recipe, bool(base)
        )

    def _encoded(self, text: Sequence[str]) -> Tensor:
        ids = chain([END], chain.from_iterable(map(self.codec.encode, text)))
        return torch.from_numpy(np.fromiter(ids, np.int64))

    def batches(self, rng: np.random.Generator) -> list[Batch]:
        tokens, places, bptt = len(self._train), np.arange(self._places), self._recipe.bptt
        firsts = rng.integers(tokens) + places * tokens // len(places)
        steps = range(math.ceil(tokens / len(places) / bptt))
        return [np.stack([places, firsts + n * bptt, np.full_like(places, n)], 1) for n in steps]

    def loss(self, batch: Batch, device: torch.device) -> Tensor:
        recipe, decoder = self._recipe, self.decoder
        places, step = torch.tensor(batch[:, 0]), int(batch[0, 2])
        at = torch.tensor(batch[:, 1]) + torch.arange(recipe.bptt + 1)[:, None]
        ids = self._train[at % len(self._train)].to(device)  # [time, batch]
        hidden = torch.rand(ids[:-1].shape, device=device) < recipe.token_dropout
        state = self._carried.before(step, places)
        y, state = decoder(torch.where(hidden, UNKNOWN, ids[:-1]), state, None)
        self._carried.keep(step, places, state)
        y, head = decoder.dropout(y).flatten(0, 1), decoder.head
        return head_loss(y, head.weight, head.bias, ids[1:].flatten(), 0.0)

    def dev_score(self, device: torch.device) -> float:
        """Perplexity."""
        rows = math.ceil(len(self._dev) / _DEV_ROW_TOKENS)
        ids = self._dev[: len(self._dev) // rows * rows].view(rows, -1).T.to(device)
        state, head = torch.zeros(rows, self.decoder.state_size, device=device), self.decoder.head
        nats = 0.0
        for x, right in zip(
            *(torch.split(s, _DEV_STEPS) for s in (ids[:-1], ids[1:])), strict=True
        ):
            y, state = self.decoder(x, state, None)
            mean = head_loss(y.flatten(0, 1), head.weight, head.bias, right.flatten(), 0.0)
            nats += float(mean) * x.numel()
        return math.exp(min(nats / ids[1:].numel(), 700))

    def graphs(self) -> dict[str, GraphSpec]:
        return network.graphs(self.decoder)

    def codec_files(self) -> dict[str, bytes]:
        return self.codec.files
