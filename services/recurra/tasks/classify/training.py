"""The classifier's side of training: batches, loss and dev score."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from torch.nn.utils.rnn import pad_sequence

from recurra.core.errors import BadInput
from recurra.export.spec import GraphSpec
from recurra.metrics.classification import ACCURACY
from recurra.nn.batching import length_buckets
from recurra.tasks.classify.data import Example
from recurra.tasks.classify.network import ClassifyNetwork
from recurra.tasks.classify.recipe import ClassifyRecipe, PoolingRecipe
from recurra.text import segmentation, word_features
from recurra.trainables.word_input import WordInput

_MAX_CLASSES = 10_000
_MAX_WORDS = 20_000  # of one training text; backpropagation holds them all


class Encoded:
    """Sequences as windows of features. A one-way network reads a sequence as one window."""

    def __init__(
        self,
        sequences: Sequence[Tensor],
        labels: Sequence[str],
        classes: Sequence[str],
        recipe: PoolingRecipe,
    ) -> None:
        ids = {label.casefold(): i for i, label in enumerate(classes)}
        ids |= {label: i for i, label in enumerate(classes)}
        self._texts, self.lengths = sequences, np.array(list(map(len, sequences)))
        self.labels = torch.tensor([ids.get(one, ids.get(one.casefold(), -1)) for one in labels])
        self._window = recipe.window_words if recipe.bidirectional else _MAX_WORDS

    def batch(self, rows: NDArray[np.int64], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Features [time, windows, width], their lengths, and each window's share of each text."""
        parts = [torch.split(self._texts[row], self._window) for row in rows]
        windows = list(chain.from_iterable(parts))
        lengths = torch.tensor(list(map(len, windows)))
        owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(list(map(len, parts))))
        shares = normalize((owners == torch.arange(len(rows))[:, None]) * lengths.float(), 1, 1)
        return pad_sequence(windows).to(device), lengths.to(device), shares.to(device)


def _split(examples: Sequence[Example]) -> list[tuple[list[str], str]]:
    texts = [(segmentation.words_of(text), label) for text, label in examples]
    if not (texts := [pair for pair in texts if pair[0]]):
        raise BadInput("no text has any words")
    return texts


class Classifying:
    """A subclass encodes the examples and makes the network."""

    dev_metric = ACCURACY
    network: ClassifyNetwork
    _train: Encoded
    _dev: Encoded

    def __init__(self, recipe: PoolingRecipe, labels: Sequence[str]) -> None:
        self._recipe, counts = recipe, Counter(labels)
        if len(counts) < 2:
            raise BadInput(
                f"every training example has the class {labels[0]!r}, and a classifier "
                "needs two or more; to use another column, add --set label_column=..."
            )
        if len(counts) > min(_MAX_CLASSES, max(10, 0.8 * len(labels))):
            raise BadInput(
                f"the file has {len(counts):,} classes for {len(labels):,} examples; name the "
                "right column with --set label_column=..."
            )
        shown = [f"{label} ({count:,})" for label, count in counts.most_common(20)]
        self.summary = f"{len(counts)} classes: {', '.join(shown)}" + " ..." * (len(counts) > 20)
        self.classes = sorted(counts)

    def _hide_some(self, features: Tensor) -> Tensor:
        return features

    def batches(self, rng: np.random.Generator) -> list[NDArray[np.int64]]:
        return length_buckets(self._train.lengths, self._recipe.batch_tokens, rng)

    def loss(self, batch: NDArray[np.int64], device: torch.device) -> Tensor:
        recipe, labels = self._recipe, self._train.labels[batch].to(device)
        features, lengths, shares = self._train.batch(batch, device)

        def loss_at(x: Tensor) -> Tensor:
            logits = (shares @ self.network.logits(x, lengths)).float()
            return cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing)

        x = self.network.embed(self._hide_some(features))
        if not recipe.adversarial:
            return loss_at(x)
        # Each window's embeddings are moved a fixed distance in the direction that harms it most.
        probe = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(loss_at(probe), probe)
        slope = slope / (slope.square().sum((0, 2), keepdim=True).sqrt() + 1e-12)
        return loss_at(x + recipe.adversarial * slope)

    def dev_score(self, device: torch.device) -> float:
        right = 0
        for rows in length_buckets(self._dev.lengths, 4000, np.random.default_rng(0)):
            features, lengths, shares = self._dev.batch(rows, device)
            logits = shares @ self.network.logits(self.network.embed(features), lengths)
            right += int((logits.argmax(1).cpu() == self._dev.labels[rows]).sum())
        return 100 * right / len(self._dev.labels)

    def graphs(self) -> dict[str, GraphSpec]:
        return self.network.graphs()


class ClassifyTraining(Classifying):
    def __init__(
        self,
        recipe: ClassifyRecipe,
        train: Sequence[Example],
        dev: Sequence[Example],
        base: Mapping[str, bytes] | None = None,
    ):
        super().__init__(recipe, [example.label for example in train])
        texts, dev_texts = _split(train), _split(dev)
        long = sum(len(text) > _MAX_WORDS for text, _ in texts)
        texts, dev_texts = ([(t[:_MAX_WORDS], c) for t, c in part] for part in (texts, dev_texts))
        self._words = WordInput(
            recipe, [word for text, _ in texts for word in text], self.classes, base
        )
        self.codec = self._words.codec
        self._train, self._dev = map(self.encoded, (texts, dev_texts))
        self.network = ClassifyNetwork(
            recipe, self._words.embedding, self.codec.width, len(self.codec.labels)
        )
        if long:
            self.summary += f"; {long:,} texts are learned from their first {_MAX_WORDS:,} words"
        self.summary += self._words.summary

    def encoded(self, texts: Sequence[tuple[list[str], str]]) -> Encoded:
        features = torch.tensor(self.codec.encode([word for text, _ in texts for word in text]))
        sequences = torch.split(features, [len(text) for text, _ in texts])
        return Encoded(sequences, [label for _, label in texts], self.codec.labels, self._recipe)

    def _hide_some(self, features: Tensor) -> Tensor:
        return self._words.token_dropout(features)

    def codec_files(self) -> dict[str, bytes]:
        return {word_features.FILE: self.codec.to_bytes()}
