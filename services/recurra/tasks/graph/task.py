"""The declaration of the `graph` task."""

from collections.abc import Sequence
from typing import Any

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
from recurra.tasks.graph.recipe import GraphRecipe

_RESULT_KINDS: dict[str, ResultKind[Any]] = {
    "class": VERDICTS,
    "value": TENSOR_RESULTS,
    "nodes": TOKENS,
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
