"""The declaration of the `transcribe` task."""

from recurra.api.model_info import Usage
from recurra.core.limits import MAX_RECORDING_S
from recurra.kinds.audio import AUDIO
from recurra.kinds.utterances import UTTERANCES
from recurra.metrics.wer import WER
from recurra.tasks.base import PipelineFactory, Task, TrainableFactory
from recurra.tasks.transcribe import data
from recurra.tasks.transcribe.data import Clip
from recurra.tasks.transcribe.recipe import TranscribeRecipe


class TranscribeTask(Task[TranscribeRecipe, Clip]):
    """Recognises speech."""

    recipe_class = TranscribeRecipe
    input_kind = AUDIO
    result_kind = UTTERANCES
    metrics = (WER,)

    read_examples = staticmethod(data.read_examples)
    read_inputs = staticmethod(data.read_inputs)
    evaluate = staticmethod(data.evaluate)
    pack = staticmethod(data.pack)

    def usage(self, recipe: TranscribeRecipe) -> Usage:
        return Usage(
            "Writes down speech, live or from a recording.",
            (
                f"It takes a WAV, FLAC, Ogg or MP3 file of up to {MAX_RECORDING_S // 60} minutes.",
                f"A pause of {recipe.pause_s:g} s ends an utterance.",
            ),
        )

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.transcribe.pipeline import Recogniser

        return Recogniser

    def import_trainable(self) -> TrainableFactory[TranscribeRecipe, Clip]:
        from recurra.tasks.transcribe.training import TranscribeTraining

        return TranscribeTraining


TASK = TranscribeTask()
