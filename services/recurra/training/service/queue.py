"""The job queue, in SQLite. The service and each job's process open their own connection."""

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

POINTS = 500  # the most that one learning curve holds
_MAX_UNFINISHED = 1000
FORMAT = 2  # of the database, kept as its `user_version`
_SCHEMA = """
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
    CREATE TABLE points (
        job INTEGER NOT NULL REFERENCES jobs,
        curve TEXT NOT NULL,
        place INTEGER NOT NULL,
        done REAL NOT NULL,
        value REAL NOT NULL,
        PRIMARY KEY (job, curve, place)
    );
"""
# A file of format 2 may lack this table, and a release that does not know it ignores it.
_PROGRESS_TABLE = """
    CREATE TABLE IF NOT EXISTS progress (
        job INTEGER PRIMARY KEY REFERENCES jobs,
        epoch INTEGER NOT NULL,
        epochs INTEGER NOT NULL,
        remaining_s REAL NOT NULL DEFAULT 0,
        metric TEXT NOT NULL DEFAULT '',
        score REAL NOT NULL DEFAULT 0
    )
"""
_STORED_FIELDS = [field for field in Job._fields if field != "run_kept"]
_SELECT_JOBS = f"SELECT {', '.join(_STORED_FIELDS)} FROM jobs LEFT JOIN progress ON job = id"
_UNFINISHED = "state IN ('queued', 'running', 'publishing')"


class Plan(BaseModel):
    """A job's settings, resolved at submission so that it runs the same whenever it starts."""

    upload: str
    train: str
    dev: str
    recipe: dict[str, Any]
    base: str  # NAME@VERSION
    promote: bool
    key: str  # the idempotency key, so that the job publishes only one version


class Queue:
    """The trainer's jobs, with their messages and learning curves."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._translate_errors():
            self._db = sqlite3.connect(path, timeout=30, isolation_level=None)
            (number,) = self._db.execute("PRAGMA user_version").fetchone()
            if number > FORMAT:
                raise SetupError(f"{path} has format {number}, which is newer; upgrade Recurra")
            self._db.execute("PRAGMA journal_mode = WAL")
            # A short write-ahead log is soon reused, so a failure can be recorded on a full disk.
            self._db.execute("PRAGMA wal_autocheckpoint = 16")
            if number < FORMAT:  # a new file
                self._db.executescript(
                    f"BEGIN IMMEDIATE; {_SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;"
                )
            self._db.execute(_PROGRESS_TABLE)

    def add(self, task: str, name: str, plan: Plan) -> Job:
        """Queue a new job and return it."""
        self._check_room()
        insert = "INSERT INTO jobs (task, name, submitted_at, plan) VALUES (?, ?, ?, ?)"
        values = task, name, time.time(), plan.model_dump_json()
        ((job,),) = self._execute(f"{insert} RETURNING id", *values)
        return self.get(job)

    def get(self, job: int) -> Job:
        """Return the job with this id, or raise `BadInput`."""
        found = self._select_jobs("WHERE id = ?", job) if job < 2**63 else []
        if not found:
            raise BadInput(f"there is no job {job}")
        return found[0]

    def state(self, job: int) -> JobState | None:
        """Return the job's state, or None if there is no such job."""
        return next((found.state for found in self._select_jobs("WHERE id = ?", job)), None)

    def latest(self) -> list[Job]:
        """Return the last 1,000 jobs, oldest first."""
        return self._select_jobs("ORDER BY id DESC LIMIT 1000")[::-1]

    def unfinished(self) -> list[Job]:
        """Return the jobs that are queued, running or publishing, oldest first."""
        return self._select_jobs(f"WHERE {_UNFINISHED} ORDER BY id")

    def counts(self) -> dict[str, int]:
        """Return the number of jobs in each state."""
        return dict(self._execute("SELECT state, count(*) FROM jobs GROUP BY state"))

    def plan(self, job: int) -> Plan:
        """Return the settings that the job was submitted with."""
        return Plan.model_validate_json(
            self._execute("SELECT plan FROM jobs WHERE id = ?", job)[0][0]
        )

    def uploads_of(self, jobs: Iterable[int]) -> set[str]:
        """Return the ids of the uploads that these jobs read."""
        return {self.plan(job).upload for job in jobs if self.state(job)}

    def move(self, job: int, to: JobState, *, model: str = "", error: str = "") -> bool:
        """Change the job's state, and return whether that was allowed.

        A finished job cannot change, and one that is publishing can only succeed or fail.
        """
        unless_publishing = (
            "AND state != 'publishing'" if to in (JobState.RUNNING, JobState.CANCELLED) else ""
        )
        update = f"UPDATE jobs SET state = ?, model = ?, error = ? WHERE id = ? AND {_UNFINISHED}"
        return bool(
            self._execute(f"{update} {unless_publishing} RETURNING id", to.value, model, error, job)
        )

    def retry(self, job: int) -> bool:
        """Queue a failed job again, and return whether it was one."""
        self._check_room()
        update = "UPDATE jobs SET state = 'queued', error = '', crashes = 0"
        return bool(self._execute(f"{update} WHERE id = ? AND state = 'failed' RETURNING id", job))

    def abandon(self, job: int) -> None:
        """Mark a failed job as cancelled. It keeps its error."""
        self._execute("UPDATE jobs SET state = 'cancelled' WHERE id = ? AND state = 'failed'", job)

    def note_crash(self, job: int) -> int:
        """Count a crash of the job's process, and return how many there have been."""
        update = "UPDATE jobs SET crashes = crashes + 1 WHERE id = ? RETURNING crashes"
        return int(self._execute(update, job)[0][0])

    def note_epoch(self, job: int, epoch: int, epochs: int) -> None:
        """Record the epoch that the job has started."""
        insert = "INSERT INTO progress (job, epoch, epochs) VALUES (?, ?, ?)"
        update = "ON CONFLICT (job) DO UPDATE SET epoch = excluded.epoch"
        self._execute(f"{insert} {update}", job, epoch, min(epochs, 2**32 - 1))

    def note_score(self, job: int, metric: str, score: float) -> None:
        """Record the dev score of the job's last epoch."""
        if math.isfinite(score):
            update = "UPDATE progress SET metric = ?, score = ? WHERE job = ?"
            self._execute(update, metric, score, job)

    def note_progress(self, job: int, done: float, loss: float, remaining_s: float) -> None:
        """Record the fraction of the job that is done, its current loss, and the time left."""
        self._execute("UPDATE jobs SET done = ?, loss = ? WHERE id = ?", done, loss, job)
        self._execute("UPDATE progress SET remaining_s = ? WHERE job = ?", remaining_s, job)

    def add_point(self, job: int, curve: str, done: float, value: float) -> None:
        """Add a point to a learning curve. A resumed job overwrites those past its checkpoint."""
        if math.isfinite(value):
            insert = "INSERT OR REPLACE INTO points VALUES (?, ?, ?, ?, ?)"
            self._execute(insert, job, curve, int(done * POINTS), done, value)

    def points(self, job: int) -> list[tuple[str, float, float]]:
        """Return the job's curves as (curve, fraction done, value), in order of progress."""
        return self._execute(
            "SELECT curve, done, value FROM points WHERE job = ? ORDER BY place", job
        )

    def say(self, job: int, text: str) -> None:
        """Append a message to the job's log."""
        self._execute("INSERT INTO messages VALUES (?, ?)", job, text)

    def messages(self, job: int, skip: int) -> list[str]:
        """Return up to 1,000 of the job's messages, after the first `skip`."""
        select = "SELECT text FROM messages WHERE job = ? ORDER BY rowid LIMIT 1000 OFFSET ?"
        return [text for (text,) in self._execute(select, job, min(skip, 2**62))]

    def close(self) -> None:
        """Close the connection."""
        self._db.close()

    def _check_room(self) -> None:
        if len(self.unfinished()) >= _MAX_UNFINISHED:
            raise ServerFull(f"the queue is full: it holds {_MAX_UNFINISHED} jobs; try later")

    def _select_jobs(self, clause: str, *values: object) -> list[Job]:
        return list(map(_read_job, self._execute(f"{_SELECT_JOBS} {clause}", *values)))

    def _execute(self, statement: str, *values: object) -> list[Any]:
        with self._translate_errors():
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn SQLite's errors into Recurra's own."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                raise ServerFull(f"the trainer's disk is full or failing: {error}") from error
            raise SetupError(f"cannot use {self._path}: {error}") from error


def _read_job(row: Iterable[Any]) -> Job:
    """Convert a row of `_SELECT_JOBS`. A job that has not trained has no progress to read."""
    pairs = zip(_STORED_FIELDS, row, strict=True)
    job = Job(**{field: value for field, value in pairs if value is not None})
    state = JobState(job.state)
    return job._replace(state=state, remaining_s=job.remaining_s * (state == JobState.RUNNING))
