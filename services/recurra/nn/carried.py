"""State that training carries from one batch to the next, with no gradient."""

import torch
from torch import Tensor, nn


class CarriedState(nn.Module):
    """A row for each place in the batch. It belongs in the network, so that a checkpoint holds it.
    A step reads one copy and writes the other, so it can be taken again."""

    states: Tensor

    def __init__(self, places: int, size: int) -> None:
        super().__init__()
        self.register_buffer("states", torch.zeros(2, places, size))

    def before(self, step: int, places: Tensor) -> Tensor:
        """Step 0 starts from zeros."""
        return self.states[step % 2, places] if step else torch.zeros_like(self.states[0, places])

    def keep(self, step: int, places: Tensor, state: Tensor) -> None:
        self.states[1 - step % 2, places] = state.detach().to(self.states.dtype)
