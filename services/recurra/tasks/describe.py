"""Completing a model's description with what its task knows."""

from dataclasses import replace

from recurra import tasks
from recurra.api.model_info import ModelInfo
from recurra.core.errors import BadInput
from recurra.recipes.base import check_recipe


def with_kinds(info: ModelInfo) -> ModelInfo:
    """Fill in the model's kinds of data, metric and usage where they are missing.

    The store does not record them, and an older server does not send them. A model whose task or
    recipe this release cannot read is returned as it is, so that it can still be listed.
    """
    if info.input_kind and info.usage.summary:
        return info
    try:
        task = tasks.get(info.task)
        recipe = check_recipe(task.recipe_class, dict(info.recipe))
    except BadInput:
        return info
    return replace(
        info,
        input_kind=task.input_kind.name,
        result_kind=task.result_kind_for(recipe).name,
        tensor_inputs=task.tensor_inputs(recipe),
        metric=next((metric.name for metric in task.metrics if metric.name in info.scores), ""),
        usage=task.usage(recipe),
    )
