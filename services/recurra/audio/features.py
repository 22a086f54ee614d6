"""Log-mel features, as one module that trains the network and is exported to serve it."""

import math

import torch
from torch import Tensor, nn

from recurra.audio.codec import FRAME_HOPS
from recurra.audio.resample import HOPS_PER_S

_LOWEST_HZ, _HIGHEST = 60.0, 0.475  # of the rate, which keeps clear of the resampler's edge
# The unit of power, and the floor under it: 16-bit rounding lies below, and is like silence.
_FLOOR = 3e-10
_USUAL_LEVEL = -14.0 - math.log(_FLOOR)


class LogMel(nn.Module):
    """Turns frames of samples into log-mel features: the spectrum's shape, and then its level.

    Each frame is normalised by itself, so no feature depends on the past or the future, and gain
    changes only the level.
    """

    fourier: Tensor
    filters: Tensor
    centring: Tensor

    def __init__(self, hop: int, mels: int) -> None:
        super().__init__()
        self.length, self.outputs = FRAME_HOPS * hop, mels + 1
        rate, time = hop * HOPS_PER_S, torch.arange(self.length, dtype=torch.float64)
        hertz = torch.arange(1, int(_HIGHEST * self.length) + 1) * (rate / self.length)
        angles = time[:, None] * hertz * (2 * math.pi / rate)
        window = torch.hann_window(self.length, dtype=torch.float64)[:, None]
        norm = window.norm() * _FLOOR**0.5
        fourier = torch.cat([angles.cos(), angles.sin()], 1) * window / norm

        ends = torch.tensor([_LOWEST_HZ, _HIGHEST * rate]).div(700).log1p().tolist()
        positions = (hertz.div(700).log1p() - ends[0]) * ((mels + 1) / (ends[1] - ends[0]))
        filters = (1 - (positions[:, None] - torch.arange(1, mels + 1)).abs()).clamp(min=0)

        mean = torch.full((mels, 1), 1 / mels)
        centring = torch.cat([(torch.eye(mels) - mean) / 5, mean / 8], 1)
        for name, value in ("fourier", fourier), ("filters", filters), ("centring", centring):
            self.register_buffer(name, value.float(), persistent=False)

    def power(self, frames: Tensor) -> Tensor:
        """Return the power in each mel band."""
        # [..., length] -> [..., mels]
        parts = frames @ self.fourier
        real, imaginary = torch.split(parts * parts, len(self.filters), -1)
        return (real + imaginary) @ self.filters

    def compress(self, power: Tensor) -> Tensor:
        """Turn band powers into `mels` mean-subtracted log powers, followed by their mean."""
        return ((power + 1).log() - _USUAL_LEVEL) @ self.centring

    def forward(self, frames: Tensor) -> tuple[Tensor]:
        return (self.compress(self.power(frames)),)
