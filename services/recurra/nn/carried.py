"""The recurrent state that truncated backpropagation passes from one batch to the next."""

import torch
from torch import Tensor, nn


class CarriedState(nn.Module):
    """A detached recurrent state for each batch slot.

    It is a module so that training checkpoints hold it. A step reads one copy and writes the other,
    so a failed step can be retried.
    """

    states: Tensor

    def __init__(self, slots: int, size: int) -> None:
        super().__init__()
        self.register_buffer("states", torch.zeros(2, slots, size))

    def before(self, step: int, slots: Tensor) -> Tensor:
        """Return the states from which `slots` start a training step. Step 0 starts from zeros."""
        return self.states[step % 2, slots] if step else torch.zeros_like(self.states[0, slots])

    def keep(self, step: int, slots: Tensor, state: Tensor) -> None:
        """Save the states in which `slots` ended a training step, for the next."""
        self.states[1 - step % 2, slots] = state.detach().to(self.states.dtype)
