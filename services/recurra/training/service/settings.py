"""What the trainer is started with, which each job's process is told in turn."""

from pathlib import Path

from pydantic import BaseModel


class Settings(BaseModel):
    store: str
    state: Path  # absolute, like `data`
    data: Path | None
    device: str
    jobs_at_once: int
    max_upload_bytes: int

    @property
    def queue(self) -> Path:
        return self.state / "jobs.sqlite"

    @property
    def uploads(self) -> Path:
        return self.state / "uploads"

    @property
    def runs(self) -> Path:
        return self.state / "runs"
