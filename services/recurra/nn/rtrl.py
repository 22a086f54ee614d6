"""Real-time recurrent learning, for one layer of simple cells: h = f(W z), where z = [x, h, 1].

The sensitivities dh/dW go forward in time with the state, so a gradient needs no history. They are
hidden x hidden x (inputs + hidden + 1) numbers, and a step costs `hidden` times as many products.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_Function = Callable[[Tensor], Tensor]
# Each activation, and its derivative as a function of its value.
CELLS: dict[str, tuple[_Function, _Function]] = {
    "rnn": (torch.tanh, lambda h: 1 - h * h),
    "logistic": (torch.sigmoid, lambda h: h * (1 - h)),
    "relu": (torch.relu, lambda h: (torch.zeros_like(h) < h).to(h.dtype)),
}


def joined_weights(layer: nn.Module) -> Tensor:
    """Return a layer's weights and biases as the one matrix W, [hidden, inputs + hidden + 1]."""
    input_weights, recurrent, *biases = (
        layer.get_parameter(f"{name}_l0")
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    return torch.cat([input_weights, recurrent, (biases[0] + biases[1])[:, None]], 1)


def advance(
    cell: str, weights: Tensor, x: Tensor, h: Tensor, sensitivity: Tensor
) -> tuple[Tensor, Tensor]:
    """Take one step, and return the next state and sensitivities.

    `weights` may have a batch axis. sensitivity: [batch, hidden, W's size]
    """
    (activation, derivative), hidden = CELLS[cell], h.shape[1]
    z = torch.cat([x, h, torch.ones_like(h[:, :1])], 1)
    h = activation((weights @ z[:, :, None])[:, :, 0])
    direct = torch.eye(hidden, dtype=h.dtype, device=h.device)[:, :, None] * z[:, None, None, :]
    through_state = weights[..., -hidden - 1 : -1] @ sensitivity
    return h, derivative(h)[:, :, None] * (through_state + direct.flatten(2))


def run(
    cell: str, weights: Tensor, x: Tensor, h: Tensor, sensitivity: Tensor
) -> tuple[Tensor, Tensor]:
    """Run over `x`, and return every step's output and the last sensitivities.

    An output depends on `weights` through its sensitivities alone, so a loss on it gets the
    gradient of the whole past.
    """
    zero_with_gradient, detached = (weights - weights.detach()).flatten(), weights.detach()
    outputs = []
    for step in x:
        h, sensitivity = advance(cell, detached, step, h, sensitivity)
        outputs.append(h + sensitivity @ zero_with_gradient)
    return torch.stack(outputs), sensitivity
