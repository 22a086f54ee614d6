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
    """Return random lengths for a padded batch, one of which is the full `time`."""
    lengths = torch.randint(1, time + 1, (batch,), dtype=torch.int32)
    lengths[batch // 2] = time
    return lengths


def rows_graph(module: torch.nn.Module, **inputs: Callable[[int], torch.Tensor]) -> GraphSpec:
    """Describe a module that maps each row of [1, rows, ...] independently to an output `y`.

    Each keyword names an input, and gives a function from a number of rows to a sample of it.
    """

    def sample(time: int, batch: int) -> tuple[torch.Tensor, ...]:
        return tuple(make(time * batch) for make in inputs.values())

    return GraphSpec(module, {name: {1: "rows"} for name in inputs}, ["y"], sample)
