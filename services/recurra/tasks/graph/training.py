"""The graph network's side of training: features, batches, loss and dev score."""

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

_MOST_CLASSES, _FEWEST_STEPS, _NONE = 1000, 8, -100

Batch = Sequence[tuple[Union, Tensor]]


def fit_preprocessing(
    recipe: GraphRecipe, train: Sequence[Example], dev: Sequence[Example]
) -> tuple[GraphRecipe, Sequence[Example], Sequence[Example]]:
    graphs, (_, predicts, key, _) = [one.graph for one in train], train[0]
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
        if not 2 <= len(fitted.classes) <= _MOST_CLASSES:
            raise BadInput(
                f"{key!r} has {len(fitted.classes):,} classes, and needs 2 to {_MOST_CLASSES:,}; "
                "see --set target=NAME and --set predicts=value"
            )
    settled = {"fitted": fitted, "predicts": predicts, "target": key}
    return recipe.model_copy(update=settled), train, dev


class GraphTraining:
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
        fitted, encoded = self._fitted, []
        ids = {label: number for number, label in enumerate(fitted.classes)}
        for graph, _, key, answers in examples:
            if fitted.value:
                truth = torch.tensor(features.encode([{key: answers}], [fitted.value], "graph"))[
                    :, 1:
                ]
            else:
                truth = torch.tensor([ids.get(answer, _NONE) for answer in answers])
            if (truth != _NONE).any():
                encoded.append((union_of([graph], fitted), truth))
        if not encoded:
            raise BadInput("the dev graphs have none of the training graphs' classes")
        return encoded

    def batches(self, rng: np.random.Generator) -> list[list[tuple[Union, Tensor]]]:
        """A few graphs are passed several times an epoch."""
        sizes = [len(union.nodes) for union, _ in self._train]
        passes = range(max(1, _FEWEST_STEPS // len(sizes)))
        most = self._recipe.batch_nodes
        return [batch for _ in passes for batch in shuffled_batches(self._train, sizes, most, rng)]

    def _outputs(self, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
        """With the truth, and without the nodes that have no label."""
        unions, truths = zip(*batch, strict=True)
        outputs, truth = self.network(joined(unions), device).float(), torch.cat(truths).to(device)
        known = slice(None) if self._fitted.value else truth != _NONE
        return outputs[known], truth[known]

    def loss(self, batch: Batch, device: torch.device) -> Tensor:
        return (mse_loss if self._fitted.value else cross_entropy)(*self._outputs(batch, device))

    def dev_score(self, device: torch.device) -> float:
        """The squared error, of the probabilities if it gives classes. On a few graphs that is far
        steadier than accuracy, and one confident mistake does not swamp it."""
        parts = [
            self._outputs(self._dev[at : at + 64], device) for at in range(0, len(self._dev), 64)
        ]
        outputs, truth = map(torch.cat, zip(*parts, strict=True))
        if not self._fitted.value:
            outputs, truth = outputs.softmax(1), one_hot(truth, outputs.shape[1]).float()
        return float(mse_loss(outputs, truth))

    def graphs(self) -> dict[str, GraphSpec]:
        return self.network.graphs()

    def codec_files(self) -> dict[str, bytes]:
        return {}
