"""A training run's progress, on standard error. Off a terminal, only its messages show."""

from typing import Self

from rich.console import Console
from rich.progress import Progress, TextColumn

from recurra.api.jobs import Watcher


class ProgressBar(Watcher):
    """Draws a run's progress and loss within a `with` block, and prints its messages."""

    def __init__(self, name: str) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._progress = Progress(
            *Progress.get_default_columns()[1:],
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._name = name
        self._task = self._progress.add_task(name, total=1.0)

    def advanced(self, done: float, loss: float) -> None:
        self._progress.update(
            self._task, completed=done, description=f"{self._name}, loss {loss:.3f}"
        )

    def say(self, message: str) -> None:
        self._console.print(message)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()
