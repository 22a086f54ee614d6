"""Starting, watching and stopping the jobs' processes."""

import asyncio
import logging
import os
import shutil
import subprocess
import sys
import time

from recurra.api.jobs import JobState
from recurra.core.errors import ServerFull
from recurra.training.service.queue import Queue
from recurra.training.service.runs import Runs
from recurra.training.service.settings import Settings
from recurra.training.service.uploads import Uploads
from recurra.wire.tokens import INFERENCE_TOKEN, TRAINING_TOKEN

_log = logging.getLogger(__name__)
_POLL_EVERY_S, _SWEEP_EVERY_S = 0.2, 600.0
_MAX_CRASHES = 3


class Runner:
    """Gives each unfinished job a process, oldest first. That also resumes jobs after a restart."""

    def __init__(self, settings: Settings, queue: Queue, uploads: Uploads) -> None:
        self._settings, self._queue, self._uploads = settings, queue, uploads
        self._runs = Runs(settings.runs)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    async def run_forever(self) -> None:
        """Poll the queue and clean up old files until cancelled. Then kill the jobs' processes."""
        sweep_at = 0.0
        try:
            while True:
                try:
                    self._poll()
                    if time.monotonic() > sweep_at:
                        await self._sweep()
                        sweep_at = time.monotonic() + _SWEEP_EVERY_S
                except ServerFull:
                    _log.error("the disk is full")
                    await asyncio.sleep(5)
                await asyncio.sleep(_POLL_EVERY_S)
        finally:
            for process in self._processes.values():
                with process:
                    process.kill()

    def _poll(self) -> None:
        """Kill cancelled jobs, reap those that have exited, and start waiting ones."""
        for job, process in list(self._processes.items()):
            if self._queue.get(job).state == JobState.CANCELLED:
                process.kill()
            if process.poll() is not None:
                with self._processes.pop(job):
                    self._on_exit(job, process.returncode)
        waiting = [job.id for job in self._queue.unfinished() if job.id not in self._processes]
        for job in waiting[: self._settings.jobs_at_once - len(self._processes)]:
            self._start(job)

    def _start(self, job: int) -> None:
        self._queue.move(job, JobState.RUNNING)
        _log.info("starting a job", extra={"job": job})
        arguments = ["-P", "-m", "recurra.training.job", self._settings.model_dump_json(), str(job)]
        self._processes[job] = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.PIPE,  # the job exits when this closes, however we die
            stdout=subprocess.DEVNULL,
            env={k: v for k, v in os.environ.items() if k not in (INFERENCE_TOKEN, TRAINING_TOKEN)},
            start_new_session=True,  # so that Ctrl-C reaches us alone
        )

    def _on_exit(self, job: int, code: int) -> None:
        """Fail a job whose process has crashed too often. With fewer crashes it is restarted."""
        # A job that is queued by now did not crash: it recorded a failure and was then retried.
        crashed = self._queue.get(job).state in (JobState.RUNNING, JobState.PUBLISHING)
        if crashed and self._queue.note_crash(job) >= _MAX_CRASHES:
            cause = f"its process died {_MAX_CRASHES} times, last with code {code}"
            self._queue.move(job, JobState.FAILED, error=f"{cause}; -9 is often a lack of memory")
        state = self._queue.get(job).state
        _log.info("a job's process ended", extra={"job": job, "state": state, "code": code})
        self._discard_run_unless_needed(job)

    async def _sweep(self) -> None:
        """Delete the runs and uploads that no job can use any more."""
        for job in self._runs.jobs():
            self._discard_run_unless_needed(job)
        jobs = [*(job.id for job in self._queue.unfinished()), *self._runs.jobs()]
        for folder in self._uploads.expired(self._queue.uploads_of(jobs)):
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def _discard_run_unless_needed(self, job: int) -> None:
        # This does not wait on a thread, or a retry could start on a half-deleted run.
        state = self._queue.state(job)
        if state == JobState.FAILED and self._runs.is_worth_keeping(job):
            return
        if state is None or state.over:
            self._runs.discard(job)
