"""Training a graph network: fitting its features, batches, loss and dev score."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss, one_hot

from recurra.core.errors import BadInput
from recurra.export.spec import GraphSpec
from recurra.metrics.regression import MSE
from recurra.nn.batching import shuffled_batches
from recurra.series.tables import names_in
from recurra.tasks.graph import features
from recurra.tasks.graph.data import Example
from recurra.tasks.graph.network import GraphNetwork
from recurra.tasks.graph.recipe import Fitted, GraphRecipe
from recurra.tasks.graph.union import Union, joined, union_of

_MAX_CLASSES = 1000
_MIN_GRAPHS_PER_EPOCH = 8
_UNLABELLED = -100  # the id of a node with no label, or with a class that the model lacks

Batch = Sequence[tuple[Union, Tensor]]


def fit_preprocessing(
    recipe: GraphRecipe, train: Sequence[Example], dev: Sequence[Example]
) -> tuple[GraphRecipe, Sequence[Example], Sequence[Example]]:
    """Store in the recipe the target, its classes or scaling, and each attribute's encoding."""
    graphs, predicts, key = [one.graph for one in train], train[0].predicts, train[0].key
    if (dev[0].predicts, dev[0].key) != (predicts, key):
        raise BadInput("the dev file seems to hold another target; add --set predicts and target")
    nodes, edges = [n for g in graphs for n in g.nodes], [e for g in graphs for e in g.edges]
    ignored = set(names_in(recipe.ignore))
    for name in ignored.difference(*nodes, *edges):
        raise BadInput(f"no node or edge has the attribute {name!r}, which `ignore` names")
    fitted = Fitted(
        nodes=features.fit(nodes, {"id", *ignored, *[key] * (predicts == "nodes")}, "node"),
        edges=features.fit(edges, {"source", "target", "key", *ignored}, "edge"),
        directed=sorted({graph.directed for graph in graphs if graph.edges}),
        usual_nodes=len(nodes) / len(graphs),
    )
    if predicts == "value":
        fitted.value = features.fit_numbers(key, [one.answers for one in train], "graph")
    else:
        fitted.classes = sorted({a for one in train for a in one.answers if a is not None})
        if not 2 <= len(fitted.classes) <= _MAX_CLASSES:
            raise BadInput(
                f"{key!r} has {len(fitted.classes):,} classes, and needs 2 to {_MAX_CLASSES:,}; "
                "see --set target=NAME and --set predicts=value"
            )
    update = {"fitted": fitted, "predicts": predicts, "target": key}
    return recipe.model_copy(update=update), train, dev


class GraphTraining:
    """The graph task's `Trainable`."""

    dev_metric = MSE

    def __init__(
        self,
        recipe: GraphRecipe,
        train: Sequence[Example],
        dev: Sequence[Example],
        base: Mapping[str, bytes] | None = None,
    ):
        assert recipe.fitted
        self._recipe, self._fitted = recipe, (fitted := recipe.fitted)
        counts = Counter(a for one in train for a in one.answers if isinstance(a, str))
        for label in counts.keys() - fitted.classes:
            raise BadInput(f"fine-tuning keeps the model's classes, and {label!r} is not one")
        self._train, self._dev = map(self._encoded, (train, dev))
        self.network = GraphNetwork(recipe)
        used = [", ".join(f.key for f in part) or "none" for part in (fitted.nodes, fitted.edges)]
        shown = ", ".join(f"{label} ({count:,})" for label, count in counts.most_common(20))
        self.summary = (
            f"predicting each {'node' if recipe.predicts == 'nodes' else 'graph'}'s "
            f"{recipe.target!r}, {f'of the classes {shown}' if shown else 'a value'}; "
            f"attributes of nodes: {used[0]:.300}; of edges: {used[1]:.300}"
        )

    def _encoded(self, examples: Sequence[Example]) -> Batch:
        """Encode each graph with its targets, leaving out graphs that have none."""
        fitted, encoded = self._fitted, []
        ids = {label: number for number, label in enumerate(fitted.classes)}
        for one in examples:
            if fitted.value:
                row = features.encode([{one.key: one.answers}], [fitted.value], "graph")
                target = torch.tensor(row[:, 1:])  # without the reserved column
            else:
                target = torch.tensor([ids.get(answer, _UNLABELLED) for answer in one.answers])
            if (target != _UNLABELLED).any():
                encoded.append((union_of([one.graph], fitted), target))
        if not encoded:
            raise BadInput("the dev graphs have none of the training graphs' classes")
        return encoded

    def batches(self, rng: np.random.Generator) -> list[list[tuple[Union, Tensor]]]:
        """Return one epoch's shuffled batches. A tiny dataset is repeated within the epoch."""
        sizes = [len(union.nodes) for union, _ in self._train]
        passes = range(max(1, _MIN_GRAPHS_PER_EPOCH // len(sizes)))
        limit = self._recipe.batch_nodes
        return [batch for _ in passes for batch in shuffled_batches(self._train, sizes, limit, rng)]

    def _outputs(self, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the network's outputs and their targets, leaving out unlabelled nodes."""
        unions, targets = zip(*batch, strict=True)
        outputs, target = (
            self.network(joined(unions), device).float(),
            torch.cat(targets).to(device),
        )
        known = slice(None) if self._fitted.value else target != _UNLABELLED
        return outputs[known], target[known]

    def loss(self, batch: Batch, device: torch.device) -> Tensor:
        """Return the mean squared error of values, or the mean cross-entropy of classes."""
        return (mse_loss if self._fitted.value else cross_entropy)(*self._outputs(batch, device))

    def dev_score(self, device: torch.device) -> float:
        """Return the mean squared error: of the probabilities (Brier score) for classes.

        On a few graphs that is far steadier than accuracy, and one confident mistake does not swamp
        it.
        """
        parts = [
            self._outputs(self._dev[at : at + 64], device) for at in range(0, len(self._dev), 64)
        ]
        outputs, target = map(torch.cat, zip(*parts, strict=True))
        if not self._fitted.value:
            outputs, target = outputs.softmax(1), one_hot(target, outputs.shape[1]).float()
        return float(mse_loss(outputs, target))

    def graphs(self) -> dict[str, GraphSpec]:
        """Describe the graphs to export."""
        return self.network.graphs()

    def codec_files(self) -> dict[str, bytes]:
        """Return no files, since the recipe holds the encoding."""
        return {}
