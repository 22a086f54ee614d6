"""Tasks, found lazily by the name of their folder. `docs/architecture.md` says how to add one."""

import importlib
import pkgutil
from typing import cast

from recurra.core.errors import BadInput
from recurra.tasks.base import DataSide, ServingSide, TrainingSide


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def data_side(task: str) -> DataSide:
    return cast(DataSide, _side(task, "data"))


def serving_side(task: str) -> ServingSide:
    return cast(ServingSide, _side(task, "pipeline"))


def training_side(task: str) -> TrainingSide:
    return cast(TrainingSide, _side(task, "training"))


def _side(task: str, side: str) -> object:
    if task not in names():
        raise BadInput(f"unknown task {task!r}; the tasks are: {', '.join(names())}")
    return importlib.import_module(f"{__name__}.{task}.{side}")
