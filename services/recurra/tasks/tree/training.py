"""Training a recursive network: batches, loss and dev score."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from recurra.core.errors import BadInput
from recurra.export.spec import GraphSpec
from recurra.metrics.classification import ACCURACY
from recurra.nn.batching import shuffled_batches
from recurra.tasks.tree.brackets import Tree
from recurra.tasks.tree.data import Example
from recurra.tasks.tree.forest import Forest, leaves_of
from recurra.tasks.tree.network import TreeNetwork
from recurra.tasks.tree.recipe import TreeRecipe
from recurra.text import word_features
from recurra.trainables.word_input import WordInput

_MAX_LABELS = 1000
_UNLABELLED = -100  # the id of a node with no label, which `cross_entropy` ignores
_UNKNOWN = -1  # the id of a dev label that the model lacks


class TreeTraining:
    """The tree task's `Trainable`."""

    dev_metric = ACCURACY

    def __init__(
        self,
        recipe: TreeRecipe,
        train: Sequence[Example],
        dev: Sequence[Example],
        base: Mapping[str, bytes] | None = None,
    ):
        self._recipe = recipe
        self._train, self._dev = ([one.tree for one in part] for part in (train, dev))
        counts = Counter(label for tree in self._train for label in tree.labels if label)
        if not 2 <= len(counts) <= _MAX_LABELS:
            raise BadInput(
                f"the trees have {len(counts):,} different labels, and need 2 to "
                f"{_MAX_LABELS:,}; the first word in each bracket is its label"
            )
        leaves = [word for tree in self._train for word in tree.words if word]
        self._words = WordInput(recipe, leaves, counts, base)
        self.codec = codec = self._words.codec
        self._ids = {label: number for number, label in enumerate(codec.labels)} | {"": _UNLABELLED}
        self.network = TreeNetwork(recipe, self._words.embedding, codec.width, len(codec.labels))
        shown = [f"{label} ({count:,})" for label, count in counts.most_common(20)]
        self.summary = f"{len(counts)} labels: {', '.join(shown)}{self._words.summary}"

    def batches(self, rng: np.random.Generator) -> list[list[Tree]]:
        """Return one epoch's shuffled batches, each of about `batch_nodes` nodes."""
        sizes = [len(tree.words) for tree in self._train]
        return shuffled_batches(self._train, sizes, self._recipe.batch_nodes, rng)

    def logits(self, trees: Sequence[Tree], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return each node's logits, its label's id and whether it is a root, in written order."""
        forest = Forest(trees)
        leaves = torch.tensor(self.codec.encode(leaves_of(trees, forest)), device=device)[None]
        leaves = self._words.token_dropout(leaves) if self.network.training else leaves
        labels = [self._ids.get(label, _UNKNOWN) for tree in trees for label in tree.labels]
        roots = torch.zeros(len(labels), dtype=torch.bool)
        roots[forest.roots] = True
        logits = self.network(leaves, forest)[forest.index].float()
        return logits, torch.tensor(labels, device=device), roots.to(device)

    def loss(self, batch: Sequence[Tree], device: torch.device) -> Tensor:
        """Return the labelled nodes' mean cross-entropy, with roots weighted by `root_weight`."""
        logits, labels, roots = self.logits(batch, device)
        weights = torch.where(roots, self._recipe.root_weight, 1) * (labels != _UNLABELLED)
        return (cross_entropy(logits, labels, reduction="none") * weights).sum() / weights.sum()

    def dev_score(self, device: torch.device) -> float:
        """Return the roots' accuracy in percent, or all nodes' if no root has a label."""
        by_root, correct = any(tree.labels[0] for tree in self._dev), []
        for start in range(0, len(self._dev), 256):
            logits, labels, roots = self.logits(self._dev[start : start + 256], device)
            correct.append(
                (logits.argmax(1) == labels)[(labels != _UNLABELLED) & (roots | (not by_root))]
            )
        return 100 * float(torch.cat(correct).float().mean())

    def graphs(self) -> dict[str, GraphSpec]:
        """Describe the graphs to export."""
        return self.network.graphs()

    def codec_files(self) -> dict[str, bytes]:
        """Return the vocabulary's file, which is stored with the model."""
        return {word_features.FILE: self.codec.to_bytes()}
