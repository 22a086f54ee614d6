"""How a task describes a graph to the exporter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class GraphSpec:
    """A module to export, and how to make inputs of any shape for it."""

    module: torch.nn.Module
    # Each input in the order of `forward`, with its free axes: {"state": {0: "batch"}}.
    inputs: Mapping[str, Mapping[int, str]]
    outputs: Sequence[str]
    # (time, batch) -> random valid inputs
    sample: Callable[[int, int], tuple[torch.Tensor, ...]]


def sample_lengths(time: int, batch: int) -> torch.Tensor:
    """For a padded batch. One row is full."""
    lengths = torch.randint(1, time + 1, (batch,), dtype=torch.int32)
    lengths[batch // 2] = time
    return lengths
