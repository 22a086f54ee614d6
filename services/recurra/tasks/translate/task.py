"""The declaration of the `translate` task."""

from recurra.api.model_info import Usage
from recurra.kinds.passages import PASSAGES
from recurra.kinds.text import TEXT
from recurra.metrics.bleu import BLEU
from recurra.tasks.base import PipelineFactory, Task, TrainableFactory
from recurra.tasks.translate import data
from recurra.tasks.translate.data import Pair
from recurra.tasks.translate.recipe import TranslateRecipe


class TranslateTask(Task[TranslateRecipe, Pair]):
    """Translates text sentence by sentence."""

    recipe_class = TranslateRecipe
    input_kind = TEXT
    result_kind = PASSAGES
    metrics = (BLEU,)

    read_examples = staticmethod(data.read_examples)
    read_inputs = staticmethod(data.read_inputs)
    evaluate = staticmethod(data.evaluate)
    pack = staticmethod(data.pack)

    def usage(self, recipe: TranslateRecipe) -> Usage:
        return Usage(
            "Translates a text, a sentence at a time.",
            (f"A sentence of over {recipe.max_sentence_pieces} subwords is translated in parts.",),
            "I like dogs. Where is the station?",
        )

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.translate.pipeline import Translator

        return Translator

    def import_trainable(self) -> TrainableFactory[TranslateRecipe, Pair]:
        from recurra.tasks.translate.training import TranslateTraining

        return TranslateTraining


TASK = TranslateTask()
