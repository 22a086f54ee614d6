"""Training jobs, as the trainer and its clients both see them."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    PUBLISHING = "publishing"  # too late to cancel
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def over(self) -> bool:
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


class JobSpec(NamedTuple):
    task: str
    name: str
    train: str  # relative to the upload, or to the trainer's data folder if there is none
    dev: str = ""
    upload: str = ""
    recipe: str = ""  # a shipped one; by default that of `base`, or `default`
    overrides: Sequence[str] = ()  # each KEY=VALUE
    base: str = ""  # a model to fine-tune
    no_promote: bool = False


class Job(NamedTuple):
    id: int
    task: str
    name: str
    state: JobState
    done: float  # from 0 to 1
    loss: float
    model: str  # NAME@VERSION, once it has succeeded
    error: str
    submitted_at: float
    run_kept: bool = False  # it has failed, and a retry goes on from where it stopped


class Watcher:
    """Hears how a run is going. This one does nothing about it."""

    def advanced(self, done: float, loss: float) -> None:
        """A step is over. `done` runs from 0 to 1, and `loss` is the epoch's mean so far."""

    def measured(self, done: float, **values: float) -> None:
        """A step's `loss` and `gradient_norm`, or an epoch's `score`."""

    def say(self, message: str) -> None:
        """Something that a user should read."""
