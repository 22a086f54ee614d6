"""Training jobs, as the trainer and its clients both see them."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class JobState(StrEnum):
    """Where a training job is in its life."""

    QUEUED = "queued"
    RUNNING = "running"
    PUBLISHING = "publishing"  # too late to cancel
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def over(self) -> bool:
        """Whether the job has ended, in any way."""
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


class JobSpec(NamedTuple):
    """What to train, as it is submitted to a trainer."""

    task: str
    name: str
    train: str  # relative to the upload, or to the trainer's data folder if there is none
    dev: str = ""
    upload: str = ""  # the id of the files that were uploaded for it
    recipe: str = ""  # a shipped recipe's name; if empty, the base model's recipe or else `default`
    overrides: Sequence[str] = ()  # each KEY=VALUE
    base: str = ""  # a model to fine-tune
    no_promote: bool = False  # publish the version without making it live


class Job(NamedTuple):
    """The status of a submitted training job."""

    id: int
    task: str
    name: str
    state: JobState
    done: float  # the fraction of the job that is finished
    loss: float
    model: str  # NAME@VERSION, once it has succeeded
    error: str
    submitted_at: float
    run_kept: bool = False  # it has failed, and a retry goes on from where it stopped
    epoch: int = 0  # the one in progress, counted from 1
    epochs: int = 0
    remaining_s: float = 0.0  # the time left to train, if it does not stop early; 0 if unknown
    metric: str = ""  # what `score` measures; empty until an epoch has been scored
    score: float = 0.0  # the last epoch's, on the dev set


class Watcher:
    """Receives a training run's progress. This base class ignores it."""

    def epoch_started(self, epoch: int, epochs: int) -> None:
        """Note that training has reached `epoch`, counted from 1, of at most `epochs`."""

    def epoch_scored(self, metric: str, score: float) -> None:
        """Note the dev score of the epoch that has just ended."""

    def advanced(self, done: float, loss: float) -> None:
        """Update a progress display with the fraction `done` and the epoch's mean `loss` so far."""

    def measured(self, done: float, **values: float) -> None:
        """Record a step's own `loss` and `gradient_norm`, or an epoch's `score`, to plot."""

    def say(self, message: str) -> None:
        """Report a message that a user should read."""
