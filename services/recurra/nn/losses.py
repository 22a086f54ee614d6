"""Cross-entropy over a large vocabulary."""

from typing import Any

import torch
from torch import Tensor

_BLOCK_ROWS = 256


class _HeadLoss(torch.autograd.Function):
    """A fused linear layer and cross-entropy. The forward pass finds the logits' gradients too."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float
    ) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        inputs, matrix, offset = x.to(dtype), weight.to(dtype), bias.to(dtype)
        gradients = inputs.new_empty(len(x), len(weight))
        total = bias.new_zeros(())
        rows = _BLOCK_ROWS if device == "cpu" else len(x)
        for start in range(0, len(x), rows):
            part, target_ids = slice(start, start + rows), targets[start : start + rows, None]
            logits = torch.addmm(offset, inputs[part], matrix.T)
            log_probs = logits.log_softmax(1, dtype=bias.dtype)
            total -= (1 - smoothing) * log_probs.gather(1, target_ids).sum()
            total -= smoothing / len(weight) * log_probs.sum()
            gradient = log_probs.exp_().sub_(smoothing / len(weight))
            at_target = gradient.gather(1, target_ids) - (1 - smoothing)
            gradients[part] = gradient.scatter_(1, target_ids, at_target)
        ctx.save_for_backward(inputs, matrix, gradients)
        return total / len(x)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, matrix, gradients = ctx.saved_tensors
        parts = gradients @ matrix, gradients.T @ inputs, gradients.sum(0)
        dtype, scale = grad_outputs[0].dtype, grad_outputs[0] / len(inputs)
        return *(part.to(dtype) * scale for part in parts), None, None


def head_loss(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Compute `cross_entropy(linear(x, weight, bias), targets, label_smoothing=smoothing)`.

    It takes a few rows at a time, so that their logits stay in the CPU's cache.
    """
    loss: Tensor = _HeadLoss.apply(x, weight, bias, targets, smoothing)  # type: ignore[no-untyped-call]
    return loss
