"""The learned segmenter's network, and its part of the tagger's training.

It learns from the same sentences as the tagger, each with a few words of its neighbours.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from recurra.export.spec import GraphSpec, sample_lengths
from recurra.nn.layers import Dropout
from recurra.nn.stack import RecurrentStack
from recurra.tasks.tag import character_features
from recurra.tasks.tag.character_features import GAP, INSIDE, SENTENCE, WORD, CharacterCodec
from recurra.tasks.tag.recipe import TagRecipe
from recurra.tasks.tag.sentence import RawText, Sentence, Starts, is_spaced

_NO_LABEL = -100
_CONTEXT_WORDS = 3
_RARE_COUNT = 4.0
_FOLDS = 10

_Example = tuple[Tensor, Tensor]  # features and labels, with a row for each character


class SegmenterNetwork(nn.Module):
    """A character LSTM that labels each character as starting a word, a sentence or neither."""

    def __init__(self, codec: CharacterCodec, hidden: int) -> None:
        super().__init__()
        self.width, width = codec.width, 32 if codec.uses_lexicon else 12
        self.embedding = nn.Embedding(codec.size, width)
        nn.init.normal_(self.embedding.weight, std=0.2)
        self.dropout = Dropout(0.3 if codec.uses_lexicon else 0.1)
        self.stack = RecurrentStack("lstm", codec.width * width, hidden, 1)
        self.head = nn.Linear(hidden, 3)

    def forward(self, x: Tensor, lengths: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
        # The state is named `memory`, since it lives in the codec state and not in the arena.
        y, memory = self.stack.step(self.embedding(x).flatten(2), memory, lengths)
        logits = self.head(y)
        return logits, logits.argmax(-1), memory

    def graph(self) -> GraphSpec:
        """Return the graph to export."""

        def sample(time: int, batch: int) -> tuple[Tensor, ...]:
            shape = time, batch, self.width
            x = torch.randint(self.embedding.num_embeddings, shape, dtype=torch.int32)
            return x, sample_lengths(time, batch), torch.rand(batch, self.stack.state_size) * 2 - 1

        inputs = {"x": {0: "time", 1: "batch"}, "lengths": {0: "batch"}, "memory": {0: "batch"}}
        return GraphSpec(self, inputs, ["logits", "label", "next_memory"], sample)


class SegmenterTraining:
    """The segmenter's examples, loss and dev score."""

    def __init__(self, codec: CharacterCodec, recipe: TagRecipe, train: Sequence[Sentence]) -> None:
        self.codec, self.network = codec, SegmenterNetwork(codec, recipe.segmenter_hidden)
        # An auxiliary head, which predicts whether the next character starts a word.
        self._next_head = nn.Linear(recipe.segmenter_hidden, 2)
        self.modules = nn.ModuleList([self.network, self._next_head])
        # Each fold's lexicon comes from the others, so that it has unseen words as new text does.
        parts = [
            train[n * len(train) // _FOLDS : (n + 1) * len(train) // _FOLDS] for n in range(_FOLDS)
        ]
        counts = [Counter(word for one in part for word in one.words) for part in parts]
        total = sum(counts, Counter[str]())
        self._examples = [
            example
            for part, own in zip(parts, counts, strict=True)
            for example in _examples(part, codec.with_lexicon(total - own))
        ]
        seen = [x[:, 1 :: codec.lookahead + 2].flatten() for x, _ in filter(None, self._examples)]
        occurrences = torch.bincount(torch.cat([*seen, torch.zeros(0).int()]), minlength=codec.size)
        base_rate = 0.05 if codec.uses_lexicon else 0.02
        self._dropout_rates = base_rate + _RARE_COUNT / (_RARE_COUNT + occurrences)
        self._unknown = torch.tensor(codec.unknown).int()

    @classmethod
    def start(
        cls, recipe: TagRecipe, train: Sequence[Sentence], base: Mapping[str, bytes] | None
    ) -> Self | None:
        """Set up the segmenter's training, or return None if the model is to have no segmenter.

        It has one if most sentences have their raw text or, in fine-tuning, if the base model does.
        """
        raws = [sentence.raw for sentence in train if sentence.raw]
        is_possible = character_features.FILE in base if base else 2 * len(raws) > len(train)
        if not (recipe.segmenter and is_possible):
            return None
        if base:
            return cls(CharacterCodec.from_bytes(base[character_features.FILE]), recipe, train)
        words = [] if is_spaced(raws) else [word for sentence in train for word in sentence.words]
        codec = CharacterCodec.fit([raw.text for raw in raws], words, recipe.segmenter_lookahead)
        return cls(codec, recipe, train)

    def loss(self, rows: NDArray[np.int64], device: torch.device) -> Tensor | float:
        """Return the loss on those of the training sentences `rows` that have raw text."""
        if not (examples := list(filter(None, map(self._examples.__getitem__, rows)))):
            return 0.0
        x, labels = _padded(examples)
        x = torch.where(torch.rand(x.shape) < self._dropout_rates[x], self._unknown[x], x)
        y, labels = self._outputs(x.to(device)), labels.to(device)
        loss = cross_entropy(self.network.head(y).flatten(0, 1).float(), labels.flatten())
        if len(y) > 1 and (ahead := labels[1:].clamp(max=WORD).flatten()).max() >= 0:
            loss = loss + cross_entropy(self._next_head(y[:-1]).flatten(0, 1).float(), ahead) / 2
        return loss

    def dev_score(self, dev: Sequence[Sentence], device: torch.device) -> float:
        """Estimate the percentage of correctly split words, well enough to choose an epoch by."""
        examples = sorted(filter(None, _examples(dev, self.codec)), key=lambda one: len(one[1]))
        wrong = words = 0
        for start in range(0, len(examples), 100):
            x, labels = (one.to(device) for one in _padded(examples[start : start + 100]))
            predicted = self.network.head(self._outputs(x)).argmax(-1)
            wrong += int(((predicted != labels) & (labels != _NO_LABEL)).sum())
            words += int((labels > INSIDE).sum())
        return 100 - 100 * wrong / max(1, words)

    def _outputs(self, x: Tensor) -> Tensor:
        """Return the LSTM's outputs for padded features, with dropout."""
        network = self.network
        x = network.dropout(network.embedding(x).flatten(2))
        y, _ = network.stack.step(x, x.new_zeros(x.shape[1], network.stack.state_size))
        return network.dropout.forward(y)


def _padded(examples: Sequence[_Example]) -> tuple[Tensor, Tensor]:
    x, labels = map(list, zip(*examples, strict=True))
    return pad_sequence(x, padding_value=GAP), pad_sequence(labels, padding_value=_NO_LABEL)


def _examples(sentences: Sequence[Sentence], codec: CharacterCodec) -> list[_Example | None]:
    """Return each sentence's features and labels, or None where it has no raw text."""
    raws = [None, *(sentence.raw for sentence in sentences), None]
    return [
        # A script with no spaces between words sometimes has them between sentences.
        raw and _example(before, raw, after, " " * (not codec.uses_lexicon or n % 8 == 0), codec)
        for n, (before, raw, after) in enumerate(zip(raws, raws[1:], raws[2:], strict=False))
    ]


def _example(
    before: RawText | None, raw: RawText, after: RawText | None, joiner: str, codec: CharacterCodec
) -> _Example | None:
    """Return the features and labels of a sentence between a few words of its neighbours."""
    parts = [raw]
    if before and raw.starts == Starts.SENTENCE:
        parts.insert(0, before.part(slice(-_CONTEXT_WORDS, None)))
    if after and after.starts == Starts.SENTENCE:
        parts.append(after.part(slice(_CONTEXT_WORDS)))
    text = joiner.join([part.text for part in parts]) + " " * (codec.lookahead + 1)
    labels, first = np.full(len(text), INSIDE), 0
    for part in parts:
        labels[[first + start for start, _ in part.spans]] = WORD
        labels[first] = SENTENCE if first else WORD
        first += len(part.text) + len(joiner)
    ids = codec.ids(character_features.code_points(text))
    at = np.flatnonzero(ids > GAP)
    return (torch.tensor(codec.features(ids, at)), torch.tensor(labels[at])) if len(at) else None
