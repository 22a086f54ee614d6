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
        """What was found in the data, in a line, so that a user can see a misread file."""

    def batches(self, rng: np.random.Generator) -> Sequence[Any]:
        """One epoch's batches, as a pure function of `rng`, so that a run can resume. Each is a
        sequence, and any slice of it is a batch too."""

    def loss(self, batch: Any, device: torch.device) -> torch.Tensor:
        """The mean loss of one of those batches."""

    def dev_score(self, device: torch.device) -> float:
        """The score on the held-out examples."""

    def graphs(self) -> dict[str, GraphSpec]:
        """The graphs to export, by name."""

    def codec_files(self) -> dict[str, bytes]:
        """The files that the pipeline needs beside the graphs."""
