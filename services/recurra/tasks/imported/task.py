"""The declaration of the `imported` task."""

import json
import math
from typing import NoReturn

import numpy as np

from recurra.api.model_info import Usage
from recurra.core.errors import BadInput
from recurra.core.limits import MAX_TENSORS_BYTES
from recurra.kinds.tensors import TENSOR_RESULTS, TENSORS
from recurra.tasks.base import PipelineFactory, Task
from recurra.tasks.imported import data
from recurra.tasks.imported.data import ImportedRecipe

_MAX_EXAMPLE_VALUES = 4096  # so that a list of models stays small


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

    def usage(self, recipe: ImportedRecipe) -> Usage:
        inputs, outputs = (", ".join(map(str, ports)) for ports in (recipe.inputs, recipe.outputs))
        shapes = list(zip(recipe.inputs, recipe.sample_shapes, strict=False))
        is_small = sum(math.prod(shape) for _, shape in shapes) <= _MAX_EXAMPLE_VALUES
        zeros = {port.name: np.zeros(shape, int).tolist() for port, shape in shapes if is_small}
        return Usage(
            f"An imported model that takes {inputs}, and gives {outputs}.",
            (f"An input may have {MAX_TENSORS_BYTES:,} bytes. An axis of -1 takes any length.",),
            json.dumps(zeros) if zeros else "",
        )

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.imported.pipeline import ImportedPipeline

        return ImportedPipeline


TASK = ImportedTask()
