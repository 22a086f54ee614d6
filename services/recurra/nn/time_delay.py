"""A time-delay layer: a linear function of its last few inputs."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recurra.nn.layers import Hidden


class TimeDelay(nn.Module):
    """y[t] = W[0] x[t] + ... + W[taps - 1] x[t - taps + 1].

    The state holds what past inputs add to each coming output. So each input meets the weights
    once, in one product, which can be int8 where the input is bounded.
    """

    def __init__(self, inputs: int, outputs: int, taps: int) -> None:
        super().__init__()
        self._outputs = outputs
        self.state_size = (taps - 1) * outputs
        self.weights = Hidden(inputs, taps * outputs)
        self.weights.weight.data /= taps**0.5

    def start_as_delay(self) -> None:
        """Initialise the layer as a pure delay, which outputs its oldest input unchanged."""
        self.weights.weight.data.zero_()[-self._outputs :].fill_diagonal_(1)
        self.weights.bias.data.zero_()

    def whole(self, x: Tensor) -> Tensor:
        """Run whole sequences, with zeros before their start."""
        # [time, batch, inputs] -> [time, batch, outputs]
        contributions = torch.split(self.weights(x), self._outputs, -1)
        y = contributions[0]
        for delay, contribution in enumerate(contributions[1:], 1):
            y = y + pad(contribution, (0, 0, 0, 0, delay, 0))[:-delay]
        return y

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step, and return the output and the next state."""
        # x: [1, batch, inputs]; state: [batch, state_size]
        sums = self.weights(x) + pad(state, (0, self._outputs))
        y, later = torch.split(sums, [self._outputs, self.state_size], -1)
        return y, later.squeeze(0)
