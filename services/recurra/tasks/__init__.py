"""The tasks that Recurra trains and serves: a folder each, imported only when it is asked for.

`docs/architecture.md` says how to add one.
"""

import importlib
import pkgutil
from typing import Any

from recurra.core.errors import BadInput
from recurra.tasks.base import Task


def names() -> list[str]:
    """Return every task's name, which is the name of its folder."""
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def get(name: str) -> Task[Any, Any]:
    """Return the `TASK` that the folder's `task.py` defines. This needs only the base install."""
    if name not in names():
        raise BadInput(f"unknown task {name!r}; the tasks are: {', '.join(names())}")
    task: Task[Any, Any] = importlib.import_module(f"{__name__}.{name}.task").TASK
    return task
