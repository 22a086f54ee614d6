"""The tagger's side of training: batches, loss and dev score."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from recurra.core.errors import BadInput
from recurra.export.spec import GraphSpec
from recurra.nn.batching import length_buckets
from recurra.tasks.tag import codec
from recurra.tasks.tag.data import Sentence
from recurra.tasks.tag.network import TagNetwork
from recurra.tasks.tag.recipe import TagRecipe

_NO_LABEL = -100  # padding, or a step spent looking ahead
_UNSEEN_LABEL = -1  # a dev label that training never saw, which always counts as a miss
_MIN_STEPS_AN_EPOCH = 24  # a small file gets smaller batches, or it would barely train


class _Encoded:
    """Sentences as tensors, cut to the maximum length and shifted by the look-ahead."""

    def __init__(self, sentences: Sequence[Sentence], by: codec.TagCodec, recipe: TagRecipe):
        ids = {label: i for i, label in enumerate(by.labels)}
        words: list[str | None] = []
        labels, lengths = [], []
        for sentence in sentences:
            for start in range(0, len(sentence.words), recipe.max_sentence_tokens):
                part = slice(start, start + recipe.max_sentence_tokens)
                words += [*sentence.words[part], *[None] * recipe.lookahead]
                labels += [_NO_LABEL] * recipe.lookahead
                labels += [ids.get(label, _UNSEEN_LABEL) for label in sentence.labels[part]]
                lengths.append(len(sentence.words[part]) + recipe.lookahead)
        self.lengths = np.array(lengths)
        self._features = torch.tensor(by.encode(words)).split(lengths)
        self._labels = torch.tensor(labels).split(lengths)

    def batch(self, rows: NDArray[np.int64], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        # features: [time, batch, width]; lengths: [batch]; labels: [time, batch]
        features = pad_sequence([self._features[row] for row in rows])
        labels = pad_sequence([self._labels[row] for row in rows], padding_value=_NO_LABEL)
        return features.to(device), torch.tensor(self.lengths[rows]).to(device), labels.to(device)


class TagTraining:
    def __init__(self, recipe: TagRecipe, train: Sequence[Sentence], dev: Sequence[Sentence]):
        self._recipe = recipe
        self.codec = codec.TagCodec.fit(
            chain.from_iterable(sentence.words for sentence in train),
            chain.from_iterable(sentence.labels for sentence in train),
            subwords=recipe.subwords,
            max_features=recipe.max_features,
            min_count=recipe.min_count,
        )
        if len(self.codec.labels) < 2:
            raise BadInput(
                f"every training word has the label {self.codec.labels[0]!r}; "
                "choose another column with --set label_column=..."
            )
        self._train = _Encoded(train, self.codec, recipe)
        self._dev = _Encoded(dev, self.codec, recipe)
        self.network = TagNetwork(recipe, self.codec)

    def batches(self, rng: np.random.Generator) -> list[NDArray[np.int64]]:
        small = int(self._train.lengths.sum()) // _MIN_STEPS_AN_EPOCH
        return length_buckets(self._train.lengths, min(self._recipe.batch_tokens, small), rng)

    def loss(self, batch: NDArray[np.int64], device: torch.device) -> Tensor:
        recipe = self._recipe
        if recipe.consistency:
            batch = np.tile(batch, 2)
        features, lengths, labels = self._train.batch(batch, device)
        # Hiding features at random teaches the network what to do with unknown ones.
        unknown = torch.arange(self.codec.width, dtype=features.dtype, device=device)
        hidden = torch.rand(features.shape, device=device) < recipe.word_dropout
        logits = self.network(torch.where(hidden, unknown, features), lengths).float()
        loss = functional.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), label_smoothing=recipe.label_smoothing
        )
        if recipe.consistency:
            # The batch ran twice under different dropout: penalise the symmetric KL divergence.
            first, second = logits.log_softmax(-1).chunk(2, 1)
            divergence = ((first.exp() - second.exp()) * (first - second)).sum(-1) / 2
            loss = loss + recipe.consistency * divergence[labels.chunk(2, 1)[0] != _NO_LABEL].mean()
        return loss

    def dev_score(self, device: torch.device) -> float:
        right = total = 0
        for rows in length_buckets(self._dev.lengths, 4000, np.random.default_rng(0)):
            features, lengths, labels = self._dev.batch(rows, device)
            right += int((self.network(features, lengths).argmax(-1) == labels).sum())
            total += int((labels != _NO_LABEL).sum())
        return 100 * right / total

    def graphs(self) -> dict[str, GraphSpec]:
        return self.network.graphs()

    def codec_files(self) -> dict[str, bytes]:
        return {codec.FILE: self.codec.to_bytes()}


prepare = TagTraining
