"""The declaration of the `caption` task."""

from recurra.api.model_info import Usage
from recurra.core.limits import MAX_IMAGE_BYTES
from recurra.kinds.image import IMAGE
from recurra.kinds.passages import PASSAGES
from recurra.metrics.bleu import BLEU
from recurra.tasks.base import PipelineFactory, Task, TrainableFactory
from recurra.tasks.caption import data
from recurra.tasks.caption.data import Example
from recurra.tasks.caption.recipe import CaptionRecipe


class CaptionTask(Task[CaptionRecipe, Example]):
    """Writes a caption for each image."""

    recipe_class = CaptionRecipe
    input_kind = IMAGE
    result_kind = PASSAGES
    metrics = (BLEU,)

    read_examples = staticmethod(data.read_examples)
    read_inputs = staticmethod(data.read_inputs)
    read_chunks = staticmethod(data.read_chunks)
    evaluate = staticmethod(data.evaluate)
    hold_out = staticmethod(data.hold_out)
    pack = staticmethod(data.pack)
    pack_pretrained = staticmethod(data.pack_pretrained)

    def usage(self, recipe: CaptionRecipe) -> Usage:
        return Usage(
            "Writes a caption for an image.",
            (
                f"It takes a JPEG, PNG or WebP file of up to {MAX_IMAGE_BYTES // 2**20} MiB.",
                f"It sees the image at {recipe.image_size} pixels a side, so fine detail is lost.",
            ),
        )

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.caption.pipeline import Captioner

        return Captioner

    def import_trainable(self) -> TrainableFactory[CaptionRecipe, Example]:
        from recurra.tasks.caption.training import CaptionTraining

        return CaptionTraining


TASK = CaptionTask()
