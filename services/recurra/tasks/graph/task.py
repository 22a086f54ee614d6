"""The declaration of the `graph` task."""

import json
from collections.abc import Sequence
from typing import Any

from recurra.api.model_info import Usage
from recurra.core.limits import MAX_GRAPH_EDGES, MAX_GRAPH_NODES
from recurra.kinds.base import ResultKind
from recurra.kinds.tensors import TENSOR_RESULTS
from recurra.kinds.text import DOCUMENT
from recurra.kinds.tokens import TOKENS
from recurra.kinds.verdicts import VERDICTS
from recurra.metrics.classification import ACCURACY
from recurra.metrics.regression import MSE
from recurra.tasks.base import PipelineFactory, Task, TrainableFactory
from recurra.tasks.graph import data
from recurra.tasks.graph.data import Example
from recurra.tasks.graph.recipe import Feature, Fitted, GraphRecipe

_RESULT_KINDS: dict[str, ResultKind[Any]] = {
    "class": VERDICTS,
    "value": TENSOR_RESULTS,
    "nodes": TOKENS,
}
_SUMMARIES = {
    "class": "Gives a graph a class, with the probability of each.",
    "value": "Predicts a graph's value.",
    "nodes": "Gives each node of a graph a class.",
}


def _example_graph(fitted: Fitted) -> dict[str, Any]:
    """Return a path of three nodes, whose attributes have values that training saw."""

    def attributes(features: Sequence[Feature]) -> dict[str, Any]:
        return {
            one.key: one.categories[0] if one.categories else [round(x, 4) for x in one.mean]
            for one in features
        }

    edges = [{"source": n, "target": n + 1, **attributes(fitted.edges)} for n in range(2)]
    return {
        "directed": fitted.directed[0] if fitted.directed else False,
        "nodes": [{"id": n, **attributes(fitted.nodes)} for n in range(3)],
        "edges": edges if fitted.directed else [],
    }


class GraphTask(Task[GraphRecipe, Example]):
    """Predicts a graph's class or its nodes' classes (by accuracy), or its values (by MSE)."""

    recipe_class = GraphRecipe
    input_kind = DOCUMENT
    result_kind = VERDICTS
    metrics = (ACCURACY, MSE)
    flushes_lines = True

    read_examples = staticmethod(data.read_examples)
    read_inputs = staticmethod(data.read_inputs)
    read_chunks = staticmethod(data.read_chunks)
    evaluate = staticmethod(data.evaluate)
    hold_out = staticmethod(data.hold_out)
    pack = staticmethod(data.pack)

    def result_kind_for(self, recipe: GraphRecipe) -> ResultKind[Any]:
        return _RESULT_KINDS[recipe.predicts]

    def usage(self, recipe: GraphRecipe) -> Usage:
        size = f"{MAX_GRAPH_NODES:,} nodes and {MAX_GRAPH_EDGES:,} edges"
        limit = f"A graph is node-link JSON, of up to {size}."
        example = json.dumps(_example_graph(recipe.fitted)) if recipe.fitted else ""
        return Usage(_SUMMARIES[recipe.predicts], (limit,), example)

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.graph.pipeline import GraphPipeline

        return GraphPipeline

    def import_trainable(self) -> TrainableFactory[GraphRecipe, Example]:
        from recurra.tasks.graph.training import GraphTraining

        return GraphTraining

    def fit_preprocessing(
        self, recipe: GraphRecipe, train: Sequence[Example], dev: Sequence[Example]
    ) -> tuple[GraphRecipe, Sequence[Example], Sequence[Example]]:
        from recurra.tasks.graph.training import fit_preprocessing

        return fit_preprocessing(recipe, train, dev)


TASK = GraphTask()
