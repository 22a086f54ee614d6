"""The trainer's settings, which it passes on to each job's process."""

from pathlib import Path

from pydantic import BaseModel


class Settings(BaseModel):
    """The options of `recurra trainer`, and the paths within its state folder."""

    store: str
    state: Path  # absolute, like `data`
    data: Path | None
    device: str
    jobs_at_once: int
    max_upload_bytes: int

    @property
    def queue(self) -> Path:
        """The job queue's database file."""
        return self.state / "jobs.sqlite"

    @property
    def uploads(self) -> Path:
        """The folder of uploaded files."""
        return self.state / "uploads"

    @property
    def runs(self) -> Path:
        """The folder of the jobs' checkpoints."""
        return self.state / "runs"
