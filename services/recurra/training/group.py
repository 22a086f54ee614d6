"""Data-parallel training across the processes that `torchrun` starts.

Each takes a shard of every batch, and their gradients are summed. So the steps are those of a
single process, and a recipe needs no change. Only the leader (rank 0) scores, saves and publishes.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as distributed
from torch import Tensor

from recurra.core.errors import TrainingFailed


@dataclass(frozen=True)
class Group:
    """This process's place in the process group. The default is a process that trains alone."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that scores, saves and publishes."""
        return self.rank == 0

    def broadcast(self, data: bytes) -> bytes:
        """Return the leader's `data` on every process."""
        if self.size == 1:
            return data
        length = torch.tensor([len(data)], device=self.device)
        with _report_lost_peer():
            distributed.broadcast(length, 0)
            # One byte is added because torch takes no empty buffer.
            buffer = bytearray(data if self.is_leader else int(length)) + b"\0"
            shared = torch.frombuffer(buffer, dtype=torch.uint8).to(self.device)
            distributed.broadcast(shared, 0)
        return shared.cpu().numpy()[:-1].tobytes()

    def sum_gradients(self, network: torch.nn.Module, loss: Tensor) -> Tensor:
        """Sum the gradients and the loss over the group in one all-reduce, and return that loss."""
        if self.size == 1:
            return loss
        parameters = [p for p in network.parameters() if p.requires_grad]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flat = torch.cat([*(gradient.flatten() for gradient in gradients), loss.detach()[None]])
        with _report_lost_peer():
            distributed.all_reduce(flat)
        parts = torch.split(flat[:-1], [parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)
        return flat[-1]


@contextmanager
def join_group(device: torch.device) -> Iterator[Group]:
    """Join `torchrun`'s process group for the block, or yield a group of one if there is none."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Group(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Group(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


@contextmanager
def _report_lost_peer() -> Iterator[None]:
    """Turn the failure of a collective operation into a message for the user."""
    try:
        yield
    except RuntimeError as error:
        raise TrainingFailed("another process of this run has stopped; run it again") from error
