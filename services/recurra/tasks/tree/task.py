"""The declaration of the `tree` task."""

from recurra.api.model_info import Usage
from recurra.core.limits import MAX_TREE_NODES
from recurra.kinds.text import DOCUMENT
from recurra.kinds.verdicts import VERDICTS
from recurra.metrics.classification import ACCURACY, NODE_ACCURACY
from recurra.tasks.base import PipelineFactory, Task, TrainableFactory
from recurra.tasks.tree import data
from recurra.tasks.tree.data import Example
from recurra.tasks.tree.recipe import TreeRecipe


class TreeTask(Task[TreeRecipe, Example]):
    """Labels a tree's nodes. It is judged on the roots, or on all nodes if no root has a label."""

    recipe_class = TreeRecipe
    input_kind = DOCUMENT
    result_kind = VERDICTS
    metrics = (ACCURACY, NODE_ACCURACY)
    flushes_lines = True

    read_examples = staticmethod(data.read_examples)
    read_inputs = staticmethod(data.read_inputs)
    read_chunks = staticmethod(data.read_chunks)
    evaluate = staticmethod(data.evaluate)

    def usage(self, recipe: TreeRecipe) -> Usage:
        return Usage(
            "Labels each node of a parse tree.",
            (f"It takes a tree in brackets, of up to {MAX_TREE_NODES:,} nodes, and not raw text.",),
            "(_ (_ It) (_ (_ is) (_ (_ very) (_ good))))",
        )

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.tree.pipeline import TreeLabeller

        return TreeLabeller

    def import_trainable(self) -> TrainableFactory[TreeRecipe, Example]:
        from recurra.tasks.tree.training import TreeTraining

        return TreeTraining


TASK = TreeTask()
