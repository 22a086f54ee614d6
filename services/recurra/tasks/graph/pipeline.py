"""Serving a graph network.

Sums are taken here in float64, whose spare bits make them the same in any order once they are
rounded to float32. So neither the nodes' numbering nor the batch changes a result.
"""

from itertools import chain

import numpy as np

from recurra.core.limits import MAX_GRAPH_CHARS
from recurra.kinds.columns import Columns
from recurra.kinds.objects import json_line
from recurra.kinds.tensors import Spec, Tensors
from recurra.kinds.tokens import Token
from recurra.kinds.verdicts import Verdict
from recurra.pipelines.documents import Document, DocumentPipeline
from recurra.pipelines.probabilities import probabilities_of, top_labels, verdict_fields
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.tasks.graph.data import category
from recurra.tasks.graph.node_link import graph_of, loads
from recurra.tasks.graph.recipe import Feature, GraphRecipe
from recurra.tasks.graph.union import Union, union_of

_OUTPUT_NAMES = ["y"]


class GraphPipeline(DocumentPipeline):
    """Answers each node-link graph with a verdict, a tensor of values, or a token for each node."""

    budget_multiplier = 6  # most of JSON is punctuation and keys

    def __init__(self, loader: Loader) -> None:
        super().__init__("a graph", MAX_GRAPH_CHARS)
        recipe = GraphRecipe.model_validate(loader.recipe)
        assert recipe.fitted
        self._fitted, self._rounds = recipe.fitted, recipe.rounds
        self.labels = recipe.fitted.classes
        self.answer_kind = {"class": Verdict, "value": Tensors, "nodes": Token}[recipe.predicts]
        self._start, self._message, self._update, self._readout = (
            loader.graph(name, one_step=False) for name in ("start", "message", "update", "readout")
        )
        node, edge = (
            _sample_attributes(features) for features in (self._fitted.nodes, self._fitted.edges)
        )
        edges = [edge | {"source": 0, "target": 0}] if self._fitted.directed else []
        directed = self._fitted.directed[:1] == [True]
        self.sample = json_line({"directed": directed, "nodes": [node | {"id": 0}], "edges": edges})

    def answer(self, documents: list[Document[str]]) -> Columns:
        graphs = [graph_of(loads(document.data)) for document in documents]
        union, ones = union_of(graphs, self._fitted), [1] * len(graphs)
        y = self.outputs(union)
        if value := self._fitted.value:
            if not np.isfinite(y).all():
                raise FloatingPointError("the values are not finite")
            layout = (Spec("value", "float64", y.shape[1:]),)
            rows = y * np.array(value.scale) + value.mean
            return Columns(ones, [[layout] * len(ones), list(map(bytes, rows))], Tensors)
        if self.answer_kind is Verdict:
            starts, ends = [one.start for one in documents], [one.end for one in documents]
            fields = verdict_fields(probabilities_of(y), self.labels, starts, ends)
            return Columns(ones, fields, Verdict)
        sizes = union.sizes.tolist()
        ids = [category(node["id"]) for graph in graphs for node in graph.nodes]
        indices = list(chain.from_iterable(map(range, sizes)))
        labelled = top_labels(probabilities_of(y), self.labels)
        boundaries = [int(not place) for place in indices]
        return Columns(sizes, [ids, indices, [at + 1 for at in indices], *labelled, boundaries])

    def outputs(self, union: Union) -> Array:
        """Run the network on a batch, and return a row for each graph or for each node."""
        # Nodes with more messages come first, and messages lie in layers: every node's first, then
        # every node's second. So each layer is added to the first rows of the total.
        degrees = np.bincount(union.receivers, minlength=len(union.nodes))
        order = np.argsort(-degrees)
        rank, degrees = np.argsort(order), degrees[order]
        by_node = np.argsort(receivers := rank[union.receivers])
        receivers = receivers[by_node]
        layers = np.arange(len(receivers)) - (np.cumsum(degrees) - degrees)[receivers]
        counts = np.bincount(layers)
        starts, layered = np.cumsum(counts) - counts, np.empty_like(by_node)
        layered[starts[layers] + receivers] = by_node
        feed = {
            "senders": rank[union.senders[layered]],
            "receivers": rank[union.receivers[layered]],
        }
        feed["edges"] = union.edges.take(layered, 0)[None]

        (h,) = self._start.run(_OUTPUT_NAMES, {"x": union.nodes.take(order, 0)[None]})
        for _ in range(self._rounds):
            total = np.zeros(h.shape[1:])
            if len(layered):
                (messages,) = self._message.run(_OUTPUT_NAMES, {"h": h, **feed})
                for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
                    total[:count] += messages[0, start : start + count]
            (h,) = self._update.run(
                _OUTPUT_NAMES, {"h": h, "total": total.astype(np.float32)[None]}
            )
        x = h[0].take(rank, 0)
        if self.answer_kind is not Token:
            firsts = np.cumsum(union.sizes) - union.sizes
            pools = np.add.reduceat(x, firsts, dtype=np.float64), np.maximum.reduceat(x, firsts)
            x = np.concatenate([*pools, union.sizes[:, None]], 1, dtype=np.float32)
        outputs: Array = self._readout.run(_OUTPUT_NAMES, {"x": x[None]})[0][0]
        return outputs


def _sample_attributes(features: list[Feature]) -> dict[str, object]:
    """Return valid attributes for a node or edge of the warm-up graph."""
    return {one.key: one.categories[0] if one.categories else one.mean for one in features}
