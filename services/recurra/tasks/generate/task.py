"""The declaration of the `generate` task."""

from recurra.api.model_info import Usage
from recurra.kinds.passages import PASSAGES
from recurra.kinds.text import PROMPT
from recurra.metrics.likelihood import CROSS_ENTROPY
from recurra.tasks.base import PipelineFactory, Task, TrainableFactory
from recurra.tasks.generate import data
from recurra.tasks.generate.recipe import GenerateRecipe


class GenerateTask(Task[GenerateRecipe, str]):
    """Continues or scores text with a language model."""

    recipe_class = GenerateRecipe
    input_kind = PROMPT
    result_kind = PASSAGES
    metrics = (CROSS_ENTROPY,)
    flushes_lines = True

    read_examples = staticmethod(data.read_examples)
    read_inputs = staticmethod(data.read_inputs)
    evaluate = staticmethod(data.evaluate)

    def usage(self, recipe: GenerateRecipe) -> Usage:
        return Usage(
            "Continues a text, in the manner of those that it was trained on.",
            (f"It writes at most {recipe.max_tokens:,} tokens, unless asked for more.",),
            "The old dog",
        )

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.generate.pipeline import Generator

        return Generator

    def import_trainable(self) -> TrainableFactory[GenerateRecipe, str]:
        from recurra.tasks.generate.training import GenerateTraining

        return GenerateTraining


TASK = GenerateTask()
