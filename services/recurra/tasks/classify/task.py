"""The declaration of the `classify` task."""

from recurra.api.model_info import Usage
from recurra.kinds.text import TEXT
from recurra.kinds.verdicts import VERDICTS
from recurra.metrics.classification import ACCURACY
from recurra.tasks.base import PipelineFactory, Task, TrainableFactory
from recurra.tasks.classify import data
from recurra.tasks.classify.data import Example
from recurra.tasks.classify.recipe import ClassifyRecipe


class ClassifyTask(Task[ClassifyRecipe, Example]):
    """Gives each text a class."""

    recipe_class = ClassifyRecipe
    input_kind = TEXT
    result_kind = VERDICTS
    metrics = (ACCURACY,)
    flushes_lines = True

    read_examples = staticmethod(data.read_examples)
    read_inputs = staticmethod(data.read_inputs)
    evaluate = staticmethod(data.evaluate)

    def usage(self, recipe: ClassifyRecipe) -> Usage:
        return Usage(
            "Gives a text a class, with the probability of each.",
            ("It picks one of its own classes, even for a text that fits none.",),
            "The service was quick, and the food was very good.",
        )

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.classify.pipeline import load

        return load

    def import_trainable(self) -> TrainableFactory[ClassifyRecipe, Example]:
        from recurra.tasks.classify.training import ClassifyTraining

        return ClassifyTraining


TASK = ClassifyTask()
