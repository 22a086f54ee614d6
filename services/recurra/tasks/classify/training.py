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
from recurra.nn.batching import length_buckets
from recurra.tasks import segment, words
from recurra.tasks.classify.data import Example
from recurra.tasks.classify.network import ClassifyNetwork
from recurra.tasks.classify.recipe import ClassifyRecipe
from recurra.tasks.word_input import WordInput

_MAX_CLASSES = 10_000
_MAX_WORDS = 20_000  # of one training text; backpropagation holds them all


class _Encoded:
    """Texts as windows of features. A one-way network reads a text as one window."""

    def __init__(
        self, texts: Sequence[tuple[list[str], str]], by: words.WordCodec, recipe: ClassifyRecipe
    ) -> None:
        ids = {label.casefold(): i for i, label in enumerate(by.labels)}
        ids |= {label: i for i, label in enumerate(by.labels)}
        self.lengths = np.array([len(text) for text, _ in texts])
        self.labels = torch.tensor([ids.get(one, ids.get(one.casefold(), -1)) for _, one in texts])
        features = torch.tensor(by.encode([word for text, _ in texts for word in text]))
        self._texts = torch.split(features, self.lengths.tolist())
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
    texts = [(segment.words_of(text), label) for text, label in examples]
    if not (texts := [pair for pair in texts if pair[0]]):
        raise BadInput("no text has any words")
    return texts


class ClassifyTraining:
    higher_is_better = True

    def __init__(
        self,
        recipe: ClassifyRecipe,
        train: Sequence[Example],
        dev: Sequence[Example],
        base: Mapping[str, bytes] | None = None,
    ):
        self._recipe, counts = recipe, Counter(example.label for example in train)
        if len(counts) < 2:
            raise BadInput(
                f"every training text has the class {train[0].label!r}, and a classifier needs two "
                "or more; if that is the wrong column, add --set label_column=..."
            )
        if len(counts) > min(_MAX_CLASSES, max(10, 0.8 * len(train))):
            raise BadInput(
                f"the training file has {len(counts):,} classes for {len(train):,} texts; name its "
                "columns with --set text_column=... --set label_column=..."
            )
        texts, dev_texts = _split(train), _split(dev)
        long = sum(len(text) > _MAX_WORDS for text, _ in texts)
        texts, dev_texts = ([(t[:_MAX_WORDS], c) for t, c in part] for part in (texts, dev_texts))
        self._words = WordInput(recipe, [word for text, _ in texts for word in text], counts, base)
        self.codec = self._words.codec
        self._train, self._dev = (_Encoded(p, self.codec, recipe) for p in (texts, dev_texts))
        self.network = ClassifyNetwork(recipe, self._words)
        shown = [f"{label} ({count:,})" for label, count in counts.most_common(20)]
        self.summary = f"{len(counts)} classes: {', '.join(shown)}" + " ..." * (len(counts) > 20)
        if long:
            self.summary += f"; {long:,} texts are learned from their first {_MAX_WORDS:,} words"
        self.summary += self._words.summary

    def batches(self, rng: np.random.Generator) -> list[NDArray[np.int64]]:
        return length_buckets(self._train.lengths, self._recipe.batch_tokens, rng)

    def loss(self, batch: NDArray[np.int64], device: torch.device) -> Tensor:
        recipe, labels = self._recipe, self._train.labels[batch].to(device)
        features, lengths, shares = self._train.batch(batch, device)

        def loss_at(x: Tensor) -> Tensor:
            logits = (shares @ self.network.logits(x, lengths)).float()
            return cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing)

        x = self.network.embed(self._words.hide_some(features))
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

    def codec_files(self) -> dict[str, bytes]:
        return {words.FILE: self.codec.to_bytes()}


prepare = ClassifyTraining
