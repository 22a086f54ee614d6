"""The jobs' run folders. That of a failed job is kept for a time, so that a retry loses no work."""

import shutil
import time
from pathlib import Path

from recurra.training.plan import CHECKPOINT_FILE

_KEPT_S = 30 * 24 * 3600


class Runs:
    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, job: int) -> Path:
        return self._root / str(job)

    def jobs(self) -> list[int]:
        """The jobs that have a folder."""
        return [int(path.name) for path in self._root.glob("*") if path.name.isdecimal()]

    def has_checkpoint(self, job: int) -> bool:
        return bool(self._checkpoints(job))

    def is_worth_keeping(self, job: int) -> bool:
        """Whether the job has a checkpoint that has not expired."""
        return any(path.stat().st_mtime > time.time() - _KEPT_S for path in self._checkpoints(job))

    def discard(self, job: int) -> None:
        shutil.rmtree(self.folder(job), ignore_errors=True)

    def _checkpoints(self, job: int) -> list[Path]:
        return list(self.folder(job).glob(f"*/{CHECKPOINT_FILE}"))
