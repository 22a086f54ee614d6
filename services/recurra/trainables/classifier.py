"""Training shared by the classifiers of text and of time series: batches, loss and dev score."""

from collections import Counter
from collections.abc import Sequence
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
from recurra.recipes.pooling import PoolingRecipe
from recurra.trainables.pooling_network import ClassifyNetwork

_MAX_CLASSES = 10_000
MAX_TRAINING_STEPS = 20_000  # of one sequence, since backpropagation holds them all in memory


class EncodedSequences:
    """Labelled feature sequences, which are batched as padded windows.

    A bidirectional network reads a long sequence in several windows, and a one-way network in one.
    A label that is not among `classes` gets the id -1, which no prediction equals.
    """

    def __init__(
        self,
        sequences: Sequence[Tensor],
        labels: Sequence[str],
        classes: Sequence[str],
        recipe: PoolingRecipe,
    ) -> None:
        ids = {label.casefold(): i for i, label in enumerate(classes)}
        ids |= {label: i for i, label in enumerate(classes)}
        self._sequences, self.lengths = sequences, np.array(list(map(len, sequences)))
        self.labels = torch.tensor([ids.get(one, ids.get(one.casefold(), -1)) for one in labels])
        self._window = recipe.window_words if recipe.bidirectional else MAX_TRAINING_STEPS

    def batch(self, rows: NDArray[np.int64], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return the padded windows of the sequences at `rows`, their lengths and their weights.

        Features are [time, windows, width]. Weights are [sequences, windows]: the fraction of each
        sequence that each window holds.
        """
        parts = [torch.split(self._sequences[row], self._window) for row in rows]
        windows = list(chain.from_iterable(parts))
        lengths = torch.tensor(list(map(len, windows)))
        owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(list(map(len, parts))))
        window_weights = normalize(
            (owners == torch.arange(len(rows))[:, None]) * lengths.float(), 1, 1
        )
        return pad_sequence(windows).to(device), lengths.to(device), window_weights.to(device)


class ClassifierTraining:
    """The base of a classifier's `Trainable`. A subclass encodes the data and adds the network."""

    dev_metric = ACCURACY
    network: ClassifyNetwork
    _train: EncodedSequences
    _dev: EncodedSequences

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

    def _token_dropout(self, features: Tensor) -> Tensor:
        """Return the features with random tokens masked. The default masks none."""
        return features

    def batches(self, rng: np.random.Generator) -> list[NDArray[np.int64]]:
        """Return one epoch's batches, as indices of sequences of similar length."""
        return length_buckets(self._train.lengths, self._recipe.batch_tokens, rng)

    def loss(self, batch: NDArray[np.int64], device: torch.device) -> Tensor:
        """Return the mean cross-entropy, at perturbed embeddings if `adversarial` is set."""
        recipe, labels = self._recipe, self._train.labels[batch].to(device)
        features, lengths, window_weights = self._train.batch(batch, device)

        def loss_at(x: Tensor) -> Tensor:
            logits = (window_weights @ self.network.logits(x, lengths)).float()
            return cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing)

        x = self.network.embed(self._token_dropout(features))
        if not recipe.adversarial:
            return loss_at(x)
        # Adversarial training (the fast gradient method): move each window's embeddings a fixed
        # distance in the direction that raises the loss most.
        probe = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(loss_at(probe), probe)
        gradient = gradient / (gradient.square().sum((0, 2), keepdim=True).sqrt() + 1e-12)
        return loss_at(x + recipe.adversarial * gradient)

    def dev_score(self, device: torch.device) -> float:
        """Return the dev accuracy in percent."""
        correct = 0
        for rows in length_buckets(self._dev.lengths, 4000, np.random.default_rng(0)):
            features, lengths, window_weights = self._dev.batch(rows, device)
            logits = window_weights @ self.network.logits(self.network.embed(features), lengths)
            correct += int((logits.argmax(1).cpu() == self._dev.labels[rows]).sum())
        return 100 * correct / len(self._dev.labels)

    def graphs(self) -> dict[str, GraphSpec]:
        """Describe the graph to export."""
        return self.network.graphs()
