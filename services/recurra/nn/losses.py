"""Cross-entropy over a large vocabulary."""

from typing import Any

import torch
from torch import Tensor

_ROWS = 256


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float
    ) -> Tensor:
        device = x.device.type
        kind = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        inputs, matrix, offset = x.to(kind), weight.to(kind), bias.to(kind)
        slopes = inputs.new_empty(len(x), len(weight))
        total = bias.new_zeros(())
        rows = _ROWS if device == "cpu" else len(x)
        for start in range(0, len(x), rows):
            part, right = slice(start, start + rows), targets[start : start + rows, None]
            logits = torch.addmm(offset, inputs[part], matrix.T)
            scores = logits.log_softmax(1, dtype=bias.dtype)
            total -= (1 - smoothing) * scores.gather(1, right).sum()
            total -= smoothing / len(weight) * scores.sum()
            slope = scores.exp_().sub_(smoothing / len(weight))
            slopes[part] = slope.scatter_(1, right, slope.gather(1, right) - (1 - smoothing))
        ctx.save_for_backward(inputs, matrix, slopes)
        return total / len(x)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        inputs, matrix, slopes = ctx.saved_tensors
        parts = slopes @ matrix, slopes.T @ inputs, slopes.sum(0)
        return *(part.to(outer[0].dtype) * (outer[0] / len(inputs)) for part in parts), None, None


def head_loss(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), targets, label_smoothing=smoothing)`.

    It takes a few rows at a time, so that their logits stay in the CPU's cache.
    """
    loss: Tensor = _HeadLoss.apply(x, weight, bias, targets, smoothing)  # type: ignore[no-untyped-call]
    return loss
