"""The declaration of the `tag` task."""

from recurra.api.model_info import Usage
from recurra.kinds.text import TEXT
from recurra.kinds.tokens import TOKENS
from recurra.metrics.classification import ACCURACY, F1
from recurra.tasks.base import PipelineFactory, Task, TrainableFactory
from recurra.tasks.tag import data
from recurra.tasks.tag.recipe import TagRecipe
from recurra.tasks.tag.sentence import Sentence


class TagTask(Task[TagRecipe, Sentence]):
    """Labels every word. A model of entities is judged by F1, and any other by accuracy."""

    recipe_class = TagRecipe
    input_kind = TEXT
    result_kind = TOKENS
    metrics = (F1, ACCURACY)

    read_examples = staticmethod(data.read_examples)
    read_inputs = staticmethod(data.read_inputs)
    evaluate = staticmethod(data.evaluate)

    def usage(self, recipe: TagRecipe) -> Usage:
        limits: tuple[str, ...]
        if recipe.bidirectional:
            limits = (
                "A word's label is final only once its sentence has ended.",
                f"A sentence of over {recipe.max_sentence_tokens:,} words is split.",
            )
        else:
            ahead = f"{recipe.lookahead} word{'s' * (recipe.lookahead != 1)}"
            limits = (f"It labels as it reads, and looks {ahead} ahead.",)
        return Usage("Labels each word of a text.", limits, "They can fish, but we can't swim.")

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.tag.pipeline import load

        return load

    def import_trainable(self) -> TrainableFactory[TagRecipe, Sentence]:
        from recurra.tasks.tag.training import TagTraining

        return TagTraining


TASK = TagTask()
