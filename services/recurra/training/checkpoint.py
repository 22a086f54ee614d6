"""Training checkpoints: a run's state in one safetensors file, which is replaced atomically."""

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
    """How far a run has come. Checkpoints store it as JSON."""

    epoch: int = 0
    step: int = 0  # within the epoch
    loss_sum: float = 0.0  # within the epoch
    best_score: float | None = None
    epochs_since_gain: int = 0


def cpu_copies(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return CPU copies that share no memory, since safetensors refuses tied weights."""
    return {key: value.to("cpu", copy=True).contiguous() for key, value in tensors.items()}


@dataclass
class RunState:
    """Everything that a run needs in order to resume, with the weights of its best epoch."""

    network: torch.nn.Module
    optimizers: Sequence[torch.optim.Optimizer]
    position: Position
    best_weights: dict[str, torch.Tensor]

    def save(self, path: Path) -> None:
        """Write the state to `path`, atomically."""
        tensors = {f"network/{key}": value for key, value in self.network.state_dict().items()}
        tensors |= {f"best/{key}": value for key, value in self.best_weights.items()}
        for number, optimizer in enumerate(self.optimizers):
            for parameter, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}/{parameter}/{key}": value for key, value in moments.items()}
        metadata = {"position": self.position.model_dump_json()}
        write_whole(path, safetensors.torch.save(cpu_copies(tensors), metadata))

    def restore(self, data: bytes) -> None:
        """Load what `save` wrote. Raises `ValueError` if it is damaged."""
        try:
            tensors = safetensors.torch.load(data)
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            self.position = Position.model_validate_json(header["__metadata__"]["position"])
        except (safetensors.SafetensorError, ValidationError) as error:
            raise ValueError("the checkpoint is damaged") from error

        def with_prefix(prefix: str) -> dict[str, torch.Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        self.network.load_state_dict(with_prefix("network/"))
        self.best_weights = with_prefix("best/")
        for number, optimizer in enumerate(self.optimizers):
            saved = optimizer.state_dict()
            for key, value in with_prefix(f"{number}/").items():
                parameter, moment = key.split("/")
                saved["state"].setdefault(int(parameter), {})[moment] = value
            optimizer.load_state_dict(saved)
