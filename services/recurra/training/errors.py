"""The failures of a run that the trainer treats differently from the rest."""

from pathlib import Path

from recurra.core.errors import TrainingFailed


class Diverged(TrainingFailed):
    """The loss stopped being finite. Resuming the run would meet the same step again."""

    def __init__(self, epoch: int, checkpoint: Path | None) -> None:
        self.reason = (
            f"the loss stopped being finite in epoch {epoch}; try a lower learning_rate, "
            "clip_value, or a gated cell"
        )
        where = f". The last good state is in {checkpoint}" if checkpoint else ""
        super().__init__(self.reason + where)


class PublishingFailed(TrainingFailed):
    """The model is trained, verified and scored, but the store did not take it."""
