"""Starting, watching and stopping the jobs' processes."""

import asyncio
import logging
import os
import shutil
import subprocess
import sys
import time

from recurra.core.errors import ServerFull
from recurra.core.jobs import JobState
from recurra.training.service.queue import Queue
from recurra.training.service.settings import Settings
from recurra.training.service.uploads import Uploads
from recurra.wire.tokens import INFERENCE_TOKEN, TRAINING_TOKEN

_log = logging.getLogger(__name__)
_LOOK_EVERY_S, _SWEEP_EVERY_S = 0.2, 600.0
_MOST_CRASHES = 3


class Runner:
    """Any unfinished job with no process gets one, oldest first. A restart needs no more."""

    def __init__(self, settings: Settings, queue: Queue, uploads: Uploads) -> None:
        self._settings, self._queue, self._uploads = settings, queue, uploads
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    async def run_forever(self) -> None:
        sweep_at = 0.0
        try:
            while True:
                try:
                    self._look()
                    if time.monotonic() > sweep_at:
                        await self._sweep()
                        sweep_at = time.monotonic() + _SWEEP_EVERY_S
                except ServerFull:
                    _log.error("the disk is full")
                    await asyncio.sleep(5)
                await asyncio.sleep(_LOOK_EVERY_S)
        finally:
            for process in self._processes.values():
                with process:
                    process.kill()

    def _look(self) -> None:
        for job, process in list(self._processes.items()):
            if self._queue.get(job).state == JobState.CANCELLED:
                process.kill()
            if process.poll() is not None:
                with self._processes.pop(job):
                    self._ended(job, process.returncode)
        waiting = [job.id for job in self._queue.unfinished() if job.id not in self._processes]
        for job in waiting[: self._settings.jobs_at_once - len(self._processes)]:
            self._start(job)

    def _start(self, job: int) -> None:
        self._queue.move(job, JobState.RUNNING)
        _log.info("starting a job", extra={"job": job})
        arguments = ["-P", "-m", "recurra.training.job", self._settings.model_dump_json(), str(job)]
        # Threads that spin while they wait are many times slower on cores that are shared.
        variables = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
        self._processes[job] = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.PIPE,  # it ends when this closes, however we die
            stdout=subprocess.DEVNULL,
            env={k: v for k, v in variables.items() if k not in (INFERENCE_TOKEN, TRAINING_TOKEN)},
            start_new_session=True,  # so that Ctrl-C reaches us alone
        )

    def _ended(self, job: int, code: int) -> None:
        if not self._queue.get(job).state.over and self._queue.note_crash(job) >= _MOST_CRASHES:
            cause = f"its process died {_MOST_CRASHES} times, last with code {code}"
            self._queue.move(job, JobState.FAILED, error=f"{cause}; -9 is often a lack of memory")
        state = self._queue.get(job).state
        _log.info("a job's process ended", extra={"job": job, "state": state, "code": code})
        if state.over:
            shutil.rmtree(self._settings.runs / str(job), ignore_errors=True)

    async def _sweep(self) -> None:
        jobs = {str(job.id): self._queue.plan(job.id).upload for job in self._queue.unfinished()}
        runs = [run for run in self._settings.runs.glob("*") if run.name not in jobs]
        for folder in (*runs, *self._uploads.expired(set(jobs.values()))):
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
