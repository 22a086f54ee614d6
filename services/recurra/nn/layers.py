"""Small layers that several networks use."""

import torch
from torch import Tensor, nn


class Hidden(nn.Linear):
    """A linear layer that is not an output head. The Muon optimiser trains layers of this type."""


class BoundedNorm(nn.LayerNorm):
    """Layer normalisation and then tanh, so that the products after it can be fixed-scale int8."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        nn.init.constant_(self.weight, 0.7)  # start where tanh is not yet flat

    def forward(self, input: Tensor) -> Tensor:
        return torch.tanh(super().forward(input))


class Dropout(nn.Dropout):
    """Dropout that is four times as fast on a CPU, by using each byte of a random number."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or input.device.type != "cpu":
            return super().forward(input)
        dropped = int(self.p * 256)
        numbers = torch.empty(input.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
        kept = numbers.view(torch.uint8)[: input.numel()].view(input.shape) >= dropped
        return input * (kept.to(input.dtype) * (256 / (256 - dropped)))
