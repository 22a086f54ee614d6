"""The process that runs one job of the training service. It reports through the job queue."""

import logging
import os
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from recurra import tasks
from recurra.api.jobs import JobState, Watcher
from recurra.core.errors import BadInput, RecurraError
from recurra.hosting.logs import start_logging
from recurra.io import files
from recurra.recipes.base import check_recipe
from recurra.store.store import Store
from recurra.training.errors import Diverged
from recurra.training.plan import find_base
from recurra.training.service.queue import POINTS, Queue
from recurra.training.service.runs import Runs
from recurra.training.service.settings import Settings
from recurra.training.unpublished import Unpublished

_log = logging.getLogger("recurra.training.job")
_PROGRESS_EVERY_S = 0.5


class _Reporter(Watcher):
    """Writes a run's progress, messages and learning curves to the job queue."""

    def __init__(self, queue: Queue, job: int) -> None:
        self._queue, self._job, self._progress_saved_at = queue, job, 0.0
        self._unsaved: dict[str, list[float]] = defaultdict(list)
        self._last_point: dict[str, int] = {}
        self._first_step: tuple[float, float] | None = None  # its time, and the fraction then done

    def epoch_started(self, epoch: int, epochs: int) -> None:
        self._queue.note_epoch(self._job, epoch, epochs)

    def epoch_scored(self, metric: str, score: float) -> None:
        self._queue.note_score(self._job, metric, score)

    def measured(self, done: float, **values: float) -> None:
        """Average each curve's values into at most `POINTS` points over the run."""
        point = int(done * POINTS)
        for curve, value in values.items():
            self._unsaved[curve].append(value)
            if point != self._last_point.get(curve):
                self._queue.add_point(self._job, curve, done, fmean(self._unsaved.pop(curve)))
                self._last_point[curve] = point

    def advanced(self, done: float, loss: float) -> None:
        if done == 1 or time.monotonic() - self._progress_saved_at > _PROGRESS_EVERY_S:
            self._queue.note_progress(self._job, done, loss, self._remaining_s(done))
            self._progress_saved_at = time.monotonic()

    def _remaining_s(self, done: float) -> float:
        """Estimate the time left from this process's own pace, since the job may have resumed."""
        now = time.monotonic()
        started_at, done_then = self._first_step = self._first_step or (now, done)
        return (now - started_at) * (1 - done) / (done - done_then) if done > done_then else 0.0

    def say(self, message: str) -> None:
        self._queue.say(self._job, message)

    def begin_publishing(self) -> None:
        """Mark the job as past cancelling, or exit if it has been cancelled already."""
        if not self._queue.move(self._job, JobState.PUBLISHING):
            sys.exit()  # it has been cancelled


def _run(settings: Settings, queue: Queue, number: int, folder: Path) -> str:
    """Run the job, resuming from what `folder` holds, and return the published NAME@VERSION."""
    job, plan, store = queue.get(number), queue.plan(number), Store(settings.store)
    reporter, unpublished = _Reporter(queue, number), Unpublished(folder)
    if bundle := unpublished.read():  # so the job's data and base model need not exist any more
        reporter.say("publishing the model that was kept")
        reporter.begin_publishing()
        version = unpublished.publish_or_keep(
            store, job.name, bundle, promote=plan.promote, key=plan.key
        )
        return f"{job.name}@{version}"

    from recurra.training import run

    root = settings.uploads / plan.upload if plan.upload else settings.data
    if root is None:
        raise BadInput("the trainer no longer has a data folder")
    files.confine(root)
    info = run.train(
        job.task,
        job.name,
        check_recipe(tasks.get(job.task).recipe_class, plan.recipe),
        plan.train,
        plan.dev or None,
        store=store,
        watcher=reporter,
        device=settings.device,
        promote=plan.promote,
        base=find_base(store, job.task, plan.base) if plan.base else None,
        runs=folder,
        key=plan.key,
        before_publishing=reporter.begin_publishing,
    )
    assert info is not None
    return info.reference


def _exit_when_trainer_exits() -> None:
    """Block on standard input, a pipe that closes however the trainer dies, and then exit."""
    os.read(0, 1)
    os._exit(1)


def main(settings: Settings, job: int) -> None:
    """Run the job, and record in the queue whether it succeeded or why it failed."""
    start_logging()
    threading.Thread(target=_exit_when_trainer_exits, daemon=True).start()
    queue, runs = Queue(settings.queue), Runs(settings.runs)
    try:
        model = _run(settings, queue, job, runs.folder(job))
    except Diverged as error:
        runs.discard(job)
        cause = error.reason
    except RecurraError as error:
        cause = str(error)
    except OSError as error:
        cause = f"the trainer cannot use {error.filename or 'its disk'}: {error.strerror}"
    except Exception as error:
        _log.exception("a job failed", extra={"job": job})
        cause = f"{type(error).__name__}: {error}"
    else:
        queue.move(job, JobState.SUCCEEDED, model=model)
        return
    queue.move(job, JobState.FAILED, error=cause[:2000].encode(errors="replace").decode())


if __name__ == "__main__":
    main(Settings.model_validate_json(sys.argv[1]), int(sys.argv[2]))
