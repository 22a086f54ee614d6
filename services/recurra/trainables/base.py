"""The interface between the training loop and a task."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from recurra.export.spec import GraphSpec
from recurra.metrics.base import Metric


class Trainable(Protocol):
    """A network joined to its data. A task's `make_trainable` makes one."""

    dev_metric: Metric  # what `dev_score` measures

    @property
    def network(self) -> torch.nn.Module: ...

    @property
    def summary(self) -> str:
        """A line on what was found in the data, so that a user can notice a misread file."""

    def batches(self, rng: np.random.Generator) -> Sequence[Any]:
        """Return one epoch's batches, as a pure function of `rng` so that a run can resume.

        Each batch is a sequence, and any slice of it is a batch too.
        """

    def loss(self, batch: Any, device: torch.device) -> torch.Tensor:
        """Return the mean loss of one of those batches."""

    def dev_score(self, device: torch.device) -> float:
        """Return `dev_metric` on the held-out examples."""

    def graphs(self) -> dict[str, GraphSpec]:
        """Return the graphs to export, by name."""

    def codec_files(self) -> dict[str, bytes]:
        """Return the files that the pipeline needs beside the graphs, by name."""
