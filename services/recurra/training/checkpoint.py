"""A run's state in one safetensors file, replaced atomically, so that the run can resume."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError

from recurra.store.backends import write_whole


class Position(BaseModel):
    """How far a run has come."""

    epoch: int = 0
    step: int = 0  # within the epoch
    loss_sum: float = 0.0  # within the epoch
    best_score: float | None = None
    epochs_since_gain: int = 0


def detached(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies that share no memory, since safetensors refuses tied weights."""
    return {key: value.to("cpu", copy=True).contiguous() for key, value in tensors.items()}


@dataclass
class RunState:
    network: torch.nn.Module
    optimizers: Sequence[torch.optim.Optimizer]
    position: Position
    best_weights: dict[str, torch.Tensor]

    def save(self, path: Path) -> None:
        tensors = {f"network/{key}": value for key, value in self.network.state_dict().items()}
        tensors |= {f"best/{key}": value for key, value in self.best_weights.items()}
        for number, optimizer in enumerate(self.optimizers):
            for parameter, slots in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}/{parameter}/{key}": value for key, value in slots.items()}
        metadata = {"position": self.position.model_dump_json()}
        write_whole(path, safetensors.torch.save(detached(tensors), metadata))

    def restore(self, data: bytes) -> None:
        try:
            tensors = safetensors.torch.load(data)
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            self.position = Position.model_validate_json(header["__metadata__"]["position"])
        except (safetensors.SafetensorError, ValidationError) as error:
            raise ValueError("the checkpoint is damaged") from error

        def under(prefix: str) -> dict[str, torch.Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        self.network.load_state_dict(under("network/"))
        self.best_weights = under("best/")
        for number, optimizer in enumerate(self.optimizers):
            saved = optimizer.state_dict()
            for key, value in under(f"{number}/").items():
                parameter, slot = key.split("/")
                saved["state"].setdefault(int(parameter), {})[slot] = value
            optimizer.load_state_dict(saved)
