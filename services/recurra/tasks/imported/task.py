"""The declaration of the `imported` task."""

from typing import NoReturn

from recurra.core.errors import BadInput
from recurra.kinds.tensors import TENSOR_RESULTS, TENSORS
from recurra.tasks.base import PipelineFactory, Task
from recurra.tasks.imported import data
from recurra.tasks.imported.data import ImportedRecipe


def _refuse(*_: object, **__: object) -> NoReturn:
    raise BadInput("an imported model has no labelled files, so it is neither trained nor scored")


class ImportedTask(Task[ImportedRecipe, object]):
    """Serves a model that was made elsewhere, as tensors in and tensors out."""

    recipe_class = ImportedRecipe
    input_kind = TENSORS
    result_kind = TENSOR_RESULTS
    metrics = ()
    can_train = False

    read_inputs = staticmethod(data.read_inputs)
    read_chunks = staticmethod(data.read_chunks)
    read_examples = evaluate = import_trainable = staticmethod(_refuse)

    def tensor_inputs(self, recipe: ImportedRecipe) -> dict[str, str]:
        return recipe.input_dtypes

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.imported.pipeline import ImportedPipeline

        return ImportedPipeline


TASK = ImportedTask()
