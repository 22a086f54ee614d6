"""Small layers that several networks use."""

import torch
from torch import Tensor, nn


class Hidden(nn.Linear):
    """A linear layer inside a network, as against a head. Muon trains these."""


class BoundedNorm(nn.LayerNorm):
    """Its outputs lie in [-1, 1], so the products after it can be int8."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        nn.init.constant_(self.weight, 0.7)  # start where tanh is not yet flat

    def forward(self, input: Tensor) -> Tensor:
        return torch.tanh(super().forward(input))


class Dropout(nn.Dropout):
    """Four times as fast on a CPU, by taking eight decisions from each random number."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or input.device.type != "cpu":
            return super().forward(input)
        dropped = int(self.p * 256)
        numbers = torch.empty(input.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
        kept = numbers.view(torch.uint8)[: input.numel()].view(input.shape) >= dropped
        return input * (kept.to(input.dtype) * (256 / (256 - dropped)))
