"""The jobs, in SQLite. The service and each job's process open it for themselves."""

import math
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from recurra.api.jobs import Job, JobState
from recurra.core.errors import BadInput, ServerFull, SetupError

POINTS = 500  # of a curve
_MOST_WAITING = 1000
_JOBS_AND_MESSAGES = """
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        task TEXT NOT NULL,
        name TEXT NOT NULL,
        state TEXT NOT NULL DEFAULT 'queued',
        done REAL NOT NULL DEFAULT 0,
        loss REAL NOT NULL DEFAULT 0,
        model TEXT NOT NULL DEFAULT '',
        error TEXT NOT NULL DEFAULT '',
        submitted_at REAL NOT NULL,
        crashes INTEGER NOT NULL DEFAULT 0,
        plan TEXT NOT NULL
    );
    CREATE INDEX by_state ON jobs (state);
    CREATE TABLE messages (job INTEGER NOT NULL REFERENCES jobs, text TEXT NOT NULL);
    CREATE INDEX by_job ON messages (job);
"""
_CURVES = """
    CREATE TABLE points (
        job INTEGER NOT NULL REFERENCES jobs,
        curve TEXT NOT NULL,
        place INTEGER NOT NULL,
        done REAL NOT NULL,
        value REAL NOT NULL,
        PRIMARY KEY (job, curve, place)
    );
"""
_MIGRATIONS = _JOBS_AND_MESSAGES, _CURVES  # each makes the next format
FORMAT = len(_MIGRATIONS)
_JOBS = "SELECT id, task, name, state, done, loss, model, error, submitted_at FROM jobs"
_UNFINISHED = "state IN ('queued', 'running', 'publishing')"


class Plan(BaseModel):
    """A job as it will run, with nothing left that a later day could resolve otherwise."""

    upload: str
    train: str
    dev: str
    recipe: dict[str, Any]
    base: str  # NAME@VERSION
    promote: bool
    key: str  # by which the store knows this job's version


class Queue:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explained():
            self._db = sqlite3.connect(path, timeout=30, isolation_level=None)
            (number,) = self._db.execute("PRAGMA user_version").fetchone()
            if number > FORMAT:
                raise SetupError(f"{path} has format {number}, which is newer; upgrade Recurra")
            self._db.execute("PRAGMA journal_mode = WAL")
            # A short log is soon written over, so a job can say that it failed on a full disk.
            self._db.execute("PRAGMA wal_autocheckpoint = 16")
            if steps := "".join(_MIGRATIONS[number:]):
                self._db.executescript(
                    f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {FORMAT}; COMMIT;"
                )

    def add(self, task: str, name: str, plan: Plan) -> Job:
        self._check_room()
        insert = (
            "INSERT INTO jobs (task, name, submitted_at, plan) VALUES (?, ?, ?, ?) RETURNING id"
        )
        return self.get(self._rows(insert, task, name, time.time(), plan.model_dump_json())[0][0])

    def get(self, job: int) -> Job:
        found = self._jobs("WHERE id = ?", job) if job < 2**63 else []
        if not found:
            raise BadInput(f"there is no job {job}")
        return found[0]

    def state(self, job: int) -> JobState | None:
        """The job's state, or None if there is no such job."""
        return next((found.state for found in self._jobs("WHERE id = ?", job)), None)

    def latest(self) -> list[Job]:
        return self._jobs("ORDER BY id DESC LIMIT 1000")[::-1]

    def unfinished(self) -> list[Job]:
        return self._jobs(f"WHERE {_UNFINISHED} ORDER BY id")

    def counts(self) -> dict[str, int]:
        return dict(self._rows("SELECT state, count(*) FROM jobs GROUP BY state"))

    def plan(self, job: int) -> Plan:
        return Plan.model_validate_json(self._rows("SELECT plan FROM jobs WHERE id = ?", job)[0][0])

    def uploads_of(self, jobs: Iterable[int]) -> set[str]:
        return {self.plan(job).upload for job in jobs if self.state(job)}

    def move(self, job: int, to: JobState, *, model: str = "", error: str = "") -> bool:
        """Whether the job could. One that is over cannot, and one that has begun to publish
        can only end by that."""
        stuck = "AND state != 'publishing'" if to in (JobState.RUNNING, JobState.CANCELLED) else ""
        update = f"UPDATE jobs SET state = ?, model = ?, error = ? WHERE id = ? AND {_UNFINISHED}"
        return bool(self._rows(f"{update} {stuck} RETURNING id", to.value, model, error, job))

    def retry(self, job: int) -> bool:
        """Queue a failed job again, and return whether it was one."""
        self._check_room()
        update = "UPDATE jobs SET state = 'queued', error = '', crashes = 0"
        return bool(self._rows(f"{update} WHERE id = ? AND state = 'failed' RETURNING id", job))

    def abandon(self, job: int) -> None:
        """Mark a failed job as cancelled. It keeps its error."""
        self._rows("UPDATE jobs SET state = 'cancelled' WHERE id = ? AND state = 'failed'", job)

    def note_crash(self, job: int) -> int:
        update = "UPDATE jobs SET crashes = crashes + 1 WHERE id = ? RETURNING crashes"
        return int(self._rows(update, job)[0][0])

    def note_progress(self, job: int, done: float, loss: float) -> None:
        self._rows("UPDATE jobs SET done = ?, loss = ? WHERE id = ?", done, loss, job)

    def add_point(self, job: int, curve: str, done: float, value: float) -> None:
        """A resumed job writes over what it measured past its checkpoint."""
        if math.isfinite(value):
            insert = "INSERT OR REPLACE INTO points VALUES (?, ?, ?, ?, ?)"
            self._rows(insert, job, curve, int(done * POINTS), done, value)

    def points(self, job: int) -> list[tuple[str, float, float]]:
        return self._rows("SELECT curve, done, value FROM points WHERE job = ? ORDER BY place", job)

    def say(self, job: int, text: str) -> None:
        self._rows("INSERT INTO messages VALUES (?, ?)", job, text)

    def messages(self, job: int, skip: int) -> list[str]:
        select = "SELECT text FROM messages WHERE job = ? ORDER BY rowid LIMIT 1000 OFFSET ?"
        return [text for (text,) in self._rows(select, job, min(skip, 2**62))]

    def close(self) -> None:
        self._db.close()

    def _check_room(self) -> None:
        if len(self.unfinished()) >= _MOST_WAITING:
            raise ServerFull(f"the queue is full: it holds {_MOST_WAITING} jobs; try later")

    def _jobs(self, clause: str, *values: object) -> list[Job]:
        jobs = (Job(*row) for row in self._rows(f"{_JOBS} {clause}", *values))
        return [job._replace(state=JobState(job.state)) for job in jobs]

    def _rows(self, statement: str, *values: object) -> list[Any]:
        with self._explained():
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                raise ServerFull(f"the trainer's disk is full or failing: {error}") from error
            raise SetupError(f"cannot use {self._path}: {error}") from error
