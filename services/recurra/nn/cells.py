"""Recurrent cells that PyTorch lacks. `docs/models.md` has their equations.

Each names its weights as the nearest PyTorch cell does, and runs one layer in one direction.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from recurra.nn.layers import Hidden

_OPEN_GATE_BIAS = 30.0  # a gate's bias, at which it is exactly 1


class _LoopedCell(nn.RNNBase):
    """The base of cells with no fused kernel, which run `step` in a Python loop."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        projected = linear(input, self._parameter("weight_ih"), self._parameter("bias_ih"))
        steps = [projected.new_zeros(input.shape[1], self.hidden_size) if hx is None else hx[0]]
        for x in projected:
            steps.append(self.step(x, steps[-1]))
        return torch.stack(steps[1:]), steps[-1][None]

    def _parameter(self, name: str) -> Tensor:
        return self.get_parameter(f"{name}_l0")

    def recurrent(self, h: Tensor, rows: slice = slice(None)) -> Tensor:
        """Apply the hidden-to-hidden weights, or some `rows` of them, to `h`."""
        return linear(h, self._parameter("weight_hh")[rows], self._parameter("bias_hh")[rows])

    def step(self, x: Tensor, h: Tensor) -> Tensor:
        """Return the next hidden state. The input weights have already been applied to `x`."""
        raise NotImplementedError


class Logistic(_LoopedCell):
    """An Elman cell with a sigmoid activation."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__("RNN_TANH", inputs, hidden)

    def step(self, x: Tensor, h: Tensor) -> Tensor:
        return torch.sigmoid(x + self.recurrent(h))


class ResetBefore(_LoopedCell):
    """The original GRU, which applies its reset gate before the recurrent product."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__("GRU", inputs, hidden)

    def step(self, x: Tensor, h: Tensor) -> Tensor:
        gates, rest = slice(2 * self.hidden_size), slice(2 * self.hidden_size, None)
        reset, update = torch.sigmoid(x[:, gates] + self.recurrent(h, gates)).chunk(2, 1)
        new = torch.tanh(x[:, rest] + self.recurrent(reset * h, rest))
        return new + update * (h - new)


class Residual(_LoopedCell):
    """A leaky-integrator cell, which moves `h` a learned fraction of the way to a tanh update.

    The increment shrinks as `h` nears that target, or an endless stream's state would overflow.
    """

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__("RNN_TANH", inputs, hidden)
        self.rate = nn.Parameter(torch.linspace(-3, 1, hidden))  # units of many time scales

    def step(self, x: Tensor, h: Tensor) -> Tensor:
        return h + torch.sigmoid(self.rate) * (torch.tanh(x + self.recurrent(h)) - h)

    def as_gru(self, name: str) -> Tensor:
        """Return a parameter in the layout of an equivalent GRU, whose gates have only biases.

        ONNX has no node for this cell, so it exports as that GRU.
        """
        value = self._parameter(name)
        if name == "bias_ih":
            return torch.cat([torch.full_like(value, _OPEN_GATE_BIAS), -self.rate, value])
        return torch.cat([torch.zeros_like(value), torch.zeros_like(value), value])


def delayed(x: Tensor, line: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenate each step of `x`, [time, batch, width], with the steps before it, oldest first.

    `line` is the delay line of earlier inputs, [batch, (taps - 1) * width]. Returns the windows and
    the next delay line.
    """
    if not (count := line.shape[1] // x.shape[2]):
        return x, line
    history = torch.cat([torch.unflatten(line, 1, (count, -1)).transpose(0, 1), x])
    windows = torch.cat([history[at : at - count or None] for at in range(count + 1)], 2)
    return windows, windows[-1, :, x.shape[2] :]


class Delay(nn.Module):
    """A time-delay layer, which sees its last `taps` inputs. Its state is that delay line."""

    def __init__(self, inputs: int, hidden: int, taps: int) -> None:
        super().__init__()
        self.state_size, self.weights = (taps - 1) * inputs, Hidden(taps * inputs, hidden)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        line = input.new_zeros(input.shape[1], self.state_size) if hx is None else hx[0]
        windows, line = delayed(input, line)
        return torch.tanh(self.weights(windows)), line[None]
