"""The backbones: the kinds of network between a forecaster's features and its outputs.

Each takes features `x` [time, batch, width], its state, and `error`: by how much its last estimate
was too high, [batch, targets], which only `Adapting` reads. It returns the raw estimate and the two
raw spreads around it, [time, batch, 3, horizon, targets], with its next state.
"""

import torch
from torch import Tensor, nn

from recurra.core.errors import BadInput
from recurra.nn import rtrl
from recurra.nn.cells import delayed
from recurra.nn.layers import Hidden
from recurra.nn.stack import RecurrentStack
from recurra.tasks.forecast.recipe import MOST_SENSITIVITIES, ForecastRecipe

_MAX_DRIFT, _MAX_SENSITIVITY, _MAX_ERROR = 10.0, 1e4, 4.0


class Head(nn.Module):
    """The output layer: an estimate, and the spreads of its prediction interval.

    The spreads read a detached copy of the hidden state, so their loss does not disturb the
    estimate.
    """

    def __init__(self, width: int, horizon: int, targets: int) -> None:
        super().__init__()
        self.shape = horizon, targets
        self.estimate, self.spreads = (nn.Linear(width, n * horizon * targets) for n in (1, 2))

    def forward(self, y: Tensor, estimate: Tensor | None = None) -> Tensor:
        estimate = self.estimate(y) if estimate is None else estimate
        raw = torch.cat([estimate, self.spreads(y.detach())], -1)
        return torch.unflatten(raw, -1, (3, *self.shape))


def _stack(recipe: ForecastRecipe, width: int) -> RecurrentStack:
    return RecurrentStack(
        recipe.cell, width, recipe.hidden, recipe.layers, dropout=recipe.dropout, taps=recipe.taps
    )


class Recurrent(nn.Module):
    """The default backbone: a stack of recurrent layers."""

    def __init__(self, recipe: ForecastRecipe, width: int, targets: int) -> None:
        super().__init__()
        self.stack = _stack(recipe, width)
        self.head = Head(recipe.hidden, recipe.horizon, targets)
        self.state_size = self.stack.state_size

    def forward(self, x: Tensor, state: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        y, state = self.stack.step(x, state)
        return self.head(self.stack.dropout(y)), state


class _WithSensitivities(nn.Module):
    """Shares a one-layer `Recurrent`'s weights, and adds RTRL's sensitivities to its state.

    These are the derivatives of the hidden state with respect to the layer's weights.
    """

    def __init__(self, recipe: ForecastRecipe, plain: Recurrent) -> None:
        super().__init__()
        self.layer, self.head = plain.stack.layers[0].directions[0], plain.head
        self.cell = recipe.cell
        self.hidden, self.weights = recipe.hidden, rtrl.joined_weights(self.layer).numel()
        if (count := self.hidden * self.weights) > MOST_SENSITIVITIES:
            raise BadInput(
                f"adapt and rtrl keep hidden x hidden x (features + hidden + 1) numbers, which is "
                f"{count:,} here; the limit is {MOST_SENSITIVITIES:,}, so lower hidden"
            )
        self.sizes = [self.hidden, count]

    @property
    def state_size(self) -> int:
        return sum(self.sizes)

    def by_unit(self, flat: Tensor) -> Tensor:
        """Reshape [batch, hidden * n] to [batch, hidden, n]."""
        return torch.unflatten(flat, 1, (self.hidden, -1))


class RealTime(_WithSensitivities):
    """The backbone for training by real-time recurrent learning (RTRL)."""

    def forward(self, x: Tensor, state: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        h, sensitivity = torch.split(state, self.sizes, 1)
        weights = rtrl.joined_weights(self.layer)
        y, sensitivity = rtrl.run(self.cell, weights, x, h, self.by_unit(sensitivity))
        return self.head(y), torch.cat([y[-1], sensitivity.flatten(1)], 1)


class Adapting(_WithSensitivities):
    """The backbone for online learning while serving, one step at a time.

    A stream's state also holds its own offsets to the layer's and the head's weights, and last a
    flag that this step found them diverging and reset them.
    """

    def __init__(self, recipe: ForecastRecipe, plain: Recurrent) -> None:
        super().__init__(recipe, plain)
        self.rate, self.targets = recipe.adapt_rate, plain.head.shape[1]
        self.sizes += [self.weights, self.targets * (self.hidden + 1), 1]

    def forward(self, x: Tensor, state: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        """Update the stream's weights by the gradient of `error`, and then take a step."""
        h, sensitivity, moved, head_moved, _ = torch.split(state, self.sizes, 1)
        estimate = self.head.estimate
        trained = torch.cat([estimate.weight, estimate.bias[:, None]], 1)

        def head(moved: Tensor) -> Tensor:
            return trained + torch.unflatten(moved, 1, (self.targets, -1))

        def with_one(h: Tensor) -> Tensor:
            return torch.cat([h, torch.ones_like(h[:, :1])], 1)

        # A step down the gradient, normalised by its size, as in least mean squares.
        slopes = head(head_moved)[:, :, :-1] @ self.by_unit(sensitivity)
        size = _squared_norms(slopes.flatten(1)) / self.targets + _squared_norms(with_one(h))
        step = error.clamp(min=-_MAX_ERROR).clamp(max=_MAX_ERROR) * self.rate / size
        moved = moved - (step[:, None] @ slopes)[:, 0]
        head_moved = head_moved - (step[:, :, None] * with_one(h)[:, None]).flatten(1)

        drift = (_squared_norms(moved) + _squared_norms(head_moved)) / _MAX_DRIFT**2
        swing = (_squared_norms(sensitivity) + _squared_norms(h)) / _MAX_SENSITIVITY**2
        stable = (drift + swing < 1).to(h.dtype)
        moved, head_moved, sensitivity, h = (
            v * stable for v in (moved, head_moved, sensitivity, h)
        )
        weights = rtrl.joined_weights(self.layer) + self.by_unit(moved)
        h, sensitivity = rtrl.advance(self.cell, weights, x[0], h, self.by_unit(sensitivity))
        own = (head(head_moved) @ with_one(h)[:, :, None]).transpose(0, 2).transpose(1, 2)
        raw = self.head(h[None], own)
        return raw, torch.cat([h, sensitivity.flatten(1), moved, head_moved, 1 - stable], 1)


def _squared_norms(rows: Tensor) -> Tensor:
    """Return each row's squared norm. ReduceSum's order of additions would depend on the batch."""
    return (rows[:, None] @ rows[:, :, None])[:, 0]


class Lagged(nn.Module):
    """The backbone for linear autoregression and NARX: a function of lagged targets and inputs."""

    def __init__(self, recipe: ForecastRecipe, width: int, targets: int) -> None:
        super().__init__()
        self.widths = [one for one in (targets, width - targets) if one]
        taps = recipe.taps, recipe.input_taps
        self.sizes = [one * (count - 1) for one, count in zip(self.widths, taps, strict=False)]
        self.state_size, self.layers = sum(self.sizes), nn.Sequential()
        width += self.state_size
        for _ in range(recipe.layers if recipe.cell == "narx" else 0):
            self.layers.extend([Hidden(width, width := recipe.hidden), nn.Tanh()])
        self.head = Head(width, recipe.horizon, targets)

    def forward(self, x: Tensor, state: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        sides = map(delayed, torch.split(x, self.widths, 2), torch.split(state, self.sizes, 1))
        windows, lines = zip(*sides, strict=True)
        return self.head(self.layers(torch.cat(windows, 2))), torch.cat(lines, 1)


class Windowed(nn.Module):
    """The backbone for `lookback`: a network that rereads a window of the past for each forecast.

    Each target is read alone, with shared weights, relative to its last value, and a segment of
    rows a step. The state is that window.
    """

    def __init__(self, recipe: ForecastRecipe, width: int, targets: int) -> None:
        super().__init__()
        self.lookback, self.segment, self.targets = recipe.lookback, recipe.segment, targets
        self.state_size = recipe.lookback * targets
        self.embed = nn.Sequential(nn.Linear(recipe.segment, recipe.hidden), nn.ReLU())
        self.stack = _stack(recipe, recipe.hidden)
        self.head = Head(recipe.hidden, recipe.horizon, 1)

    def forward(self, x: Tensor, state: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step. `x` is each target's change, since the window is relative to now."""
        past = torch.unflatten(state, 1, (self.targets, self.lookback))[:, :, 1:] - x[0, :, :, None]
        past = torch.cat([past, torch.zeros_like(past[:, :, :1])], 2)
        return self.read(past), past.flatten(1)

    def read(self, past: Tensor) -> Tensor:
        """Return the raw outputs for windows of shape [batch, targets, lookback]."""
        segments = past.reshape(-1, self.lookback // self.segment, self.segment)
        x = self.embed(segments.transpose(0, 1))
        lengths = torch.full_like(x[0, :, 0], len(x), dtype=torch.int32)
        y = self.stack.dropout(self.stack.each_layer(x, lengths)[-1][-1:])
        return torch.unflatten(self.head(y)[..., 0], 1, (-1, self.targets)).permute(0, 1, 3, 4, 2)
