"""The jobs' run folders. A failed job's is kept for a time, so that a retry loses no work."""

import shutil
import time
from pathlib import Path

from recurra.training.plan import CHECKPOINT_FILE

_KEPT_S = 30 * 24 * 3600


class Runs:
    """The folders that hold checkpoints, one for each job, named by its id."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, job: int) -> Path:
        """Return the job's folder, which may not exist yet."""
        return self._root / str(job)

    def jobs(self) -> list[int]:
        """Return the ids of the jobs that have a folder."""
        return [int(path.name) for path in self._root.glob("*") if path.name.isdecimal()]

    def has_checkpoint(self, job: int) -> bool:
        """Whether the job has saved a checkpoint."""
        return bool(self._checkpoints(job))

    def is_worth_keeping(self, job: int) -> bool:
        """Whether the job has a checkpoint that has not expired."""
        return any(path.stat().st_mtime > time.time() - _KEPT_S for path in self._checkpoints(job))

    def discard(self, job: int) -> None:
        """Delete the job's folder."""
        shutil.rmtree(self.folder(job), ignore_errors=True)

    def _checkpoints(self, job: int) -> list[Path]:
        return list(self.folder(job).glob(f"*/{CHECKPOINT_FILE}"))
