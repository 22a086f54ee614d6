"""The cells that PyTorch lacks. Each keeps its weights as the nearest of PyTorch's does, and runs
one layer in one direction. `docs/models.md` has their equations."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from recurra.nn.layers import Hidden

_OPEN = 30.0  # a gate's bias, at which it is exactly 1


class _Looped(nn.RNNBase):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        given = linear(input, self.part("weight_ih"), self.part("bias_ih"))
        steps = [given.new_zeros(input.shape[1], self.hidden_size) if hx is None else hx[0]]
        for x in given:
            steps.append(self.step(x, steps[-1]))
        return torch.stack(steps[1:]), steps[-1][None]

    def part(self, name: str) -> Tensor:
        return self.get_parameter(f"{name}_l0")

    def recurrent(self, h: Tensor, rows: slice = slice(None)) -> Tensor:
        return linear(h, self.part("weight_hh")[rows], self.part("bias_hh")[rows])

    def step(self, x: Tensor, h: Tensor) -> Tensor:
        """`x` has been through the input's weights."""
        raise NotImplementedError


class Logistic(_Looped):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__("RNN_TANH", inputs, hidden)

    def step(self, x: Tensor, h: Tensor) -> Tensor:
        return torch.sigmoid(x + self.recurrent(h))


class ResetBefore(_Looped):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__("GRU", inputs, hidden)

    def step(self, x: Tensor, h: Tensor) -> Tensor:
        gates, rest = slice(2 * self.hidden_size), slice(2 * self.hidden_size, None)
        reset, keep = torch.sigmoid(x[:, gates] + self.recurrent(h, gates)).chunk(2, 1)
        new = torch.tanh(x[:, rest] + self.recurrent(reset * h, rest))
        return new + keep * (h - new)


class Residual(_Looped):
    """What it adds shrinks as `h` nears its target, or an endless stream's state would overflow."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__("RNN_TANH", inputs, hidden)
        self.rate = nn.Parameter(torch.linspace(-3, 1, hidden))  # units of many time scales

    def step(self, x: Tensor, h: Tensor) -> Tensor:
        return h + torch.sigmoid(self.rate) * (torch.tanh(x + self.recurrent(h)) - h)

    def as_gru(self, name: str) -> Tensor:
        """ONNX has no such node. But it is a GRU whose gates have only biases."""
        own = self.part(name)
        if name == "bias_ih":
            return torch.cat([torch.full_like(own, _OPEN), -self.rate, own])
        return torch.cat([torch.zeros_like(own), torch.zeros_like(own), own])


def delayed(x: Tensor, line: Tensor) -> tuple[Tensor, Tensor]:
    """Each step of `x` [time, batch, width] beside those before it, oldest first, and the new
    `line`: [batch, (taps - 1) * width]."""
    if not (count := line.shape[1] // x.shape[2]):
        return x, line
    every = torch.cat([torch.unflatten(line, 1, (count, -1)).transpose(0, 1), x])
    windows = torch.cat([every[at : at - count or None] for at in range(count + 1)], 2)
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
