"""The kinds of network between a forecaster's features and its answers.

Each takes features [time, batch, width] and its state, and gives the raw estimate and the two raw
spreads around it, [time, batch, 3, horizon, targets], with its next state.
"""

import torch
from torch import Tensor, nn

from recurra.core.errors import BadInput
from recurra.nn import rtrl
from recurra.nn.cells import delayed
from recurra.nn.layers import Hidden
from recurra.nn.stack import RecurrentStack
from recurra.tasks.forecast.recipe import MOST_SENSITIVITIES, ForecastRecipe

_MOST_DRIFT, _MOST_SENSITIVITY, _LARGEST_ERROR = 10.0, 1e4, 4.0


class Head(nn.Module):
    """The spreads learn from what the estimate has made of the past, and do not disturb it."""

    def __init__(self, width: int, horizon: int, targets: int) -> None:
        super().__init__()
        self.shape = horizon, targets
        self.estimate, self.spreads = (nn.Linear(width, n * horizon * targets) for n in (1, 2))

    def forward(self, y: Tensor, estimate: Tensor | None = None) -> Tensor:
        estimate = self.estimate(y) if estimate is None else estimate
        return torch.unflatten(
            torch.cat([estimate, self.spreads(y.detach())], -1), -1, (3, *self.shape)
        )


class Recurrent(nn.Module):
    def __init__(self, recipe: ForecastRecipe, width: int, targets: int) -> None:
        super().__init__()
        self.stack = RecurrentStack(
            recipe.cell,
            width,
            recipe.hidden,
            recipe.layers,
            dropout=recipe.dropout,
            taps=recipe.taps,
        )
        self.head, self.state_size = (
            Head(recipe.hidden, recipe.horizon, targets),
            self.stack.state_size,
        )

    def forward(self, x: Tensor, state: Tensor, miss: Tensor) -> tuple[Tensor, Tensor]:
        y, state = self.stack.step(x, state)
        return self.head(self.stack.dropout(y)), state


class _Sensitive(nn.Module):
    """A `Recurrent` of one simple layer, whose state also holds its sensitivities."""

    def __init__(self, recipe: ForecastRecipe, plain: Recurrent) -> None:
        super().__init__()
        self.cell, self.layer, self.head = (
            recipe.cell,
            plain.stack.layers[0].directions[0],
            plain.head,
        )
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


class RealTime(_Sensitive):
    """For training."""

    def forward(self, x: Tensor, state: Tensor, miss: Tensor) -> tuple[Tensor, Tensor]:
        h, sensitivity = torch.split(state, self.sizes, 1)
        weights = rtrl.joined_weights(self.layer)
        y, sensitivity = rtrl.run(
            self.cell, weights, x, h, torch.unflatten(sensitivity, 1, (self.hidden, -1))
        )
        return self.head(y), torch.cat([y[-1], sensitivity.flatten(1)], 1)


class Adapting(_Sensitive):
    """For serving, one step at a time. The state holds how far the stream has moved each weight,
    and last whether this step found it diverging and undid that."""

    def __init__(self, recipe: ForecastRecipe, plain: Recurrent) -> None:
        super().__init__(recipe, plain)
        self.rate, self.targets = recipe.adapt_rate, plain.head.shape[1]
        self.sizes += [self.weights, self.targets * (self.hidden + 1), 1]

    def forward(self, x: Tensor, state: Tensor, miss: Tensor) -> tuple[Tensor, Tensor]:
        """`miss` is by how much the last estimate was too high: [batch, targets]."""
        h, sensitivity, moved, head_moved, _ = torch.split(state, self.sizes, 1)
        estimate = self.head.estimate
        trained = torch.cat([estimate.weight, estimate.bias[:, None]], 1)

        def head(moved: Tensor) -> Tensor:
            return trained + torch.unflatten(moved, 1, (self.targets, -1))

        def with_one(h: Tensor) -> Tensor:
            return torch.cat([h, torch.ones_like(h[:, :1])], 1)

        # A step down the gradient, normalised by its size, as in least mean squares.
        slopes = head(head_moved)[:, :, :-1] @ torch.unflatten(sensitivity, 1, (self.hidden, -1))
        size = _squared(slopes.flatten(1)) / self.targets + _squared(with_one(h))
        step = miss.clamp(min=-_LARGEST_ERROR).clamp(max=_LARGEST_ERROR) * self.rate / size
        moved = moved - (step[:, None] @ slopes)[:, 0]
        head_moved = head_moved - (step[:, :, None] * with_one(h)[:, None]).flatten(1)

        drift = (_squared(moved) + _squared(head_moved)) / _MOST_DRIFT**2
        swing = (_squared(sensitivity) + _squared(h)) / _MOST_SENSITIVITY**2
        sound = (drift + swing < 1).to(h.dtype)
        moved, head_moved, sensitivity, h = (
            one * sound for one in (moved, head_moved, sensitivity, h)
        )
        weights = rtrl.joined_weights(self.layer) + torch.unflatten(moved, 1, (self.hidden, -1))
        h, sensitivity = rtrl.advance(
            self.cell, weights, x[0], h, torch.unflatten(sensitivity, 1, (self.hidden, -1))
        )
        own = (head(head_moved) @ with_one(h)[:, :, None]).transpose(0, 2).transpose(1, 2)
        return self.head(h[None], own), torch.cat(
            [h, sensitivity.flatten(1), moved, head_moved, 1 - sound], 1
        )


def _squared(rows: Tensor) -> Tensor:
    """Each row's squared length. ReduceSum would add in an order that depends on the batch."""
    return (rows[:, None] @ rows[:, :, None])[:, 0]


class Lagged(nn.Module):
    """Linear autoregression or NARX: a function of the last few targets and inputs."""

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

    def forward(self, x: Tensor, state: Tensor, miss: Tensor) -> tuple[Tensor, Tensor]:
        sides = map(delayed, torch.split(x, self.widths, 2), torch.split(state, self.sizes, 1))
        windows, lines = zip(*sides, strict=True)
        return self.head(self.layers(torch.cat(windows, 2))), torch.cat(lines, 1)


class Windowed(nn.Module):
    """Each target alone, with shared weights: its last `lookback` values less the very last, read
    afresh for each forecast, a segment a step. The state is those values."""

    def __init__(self, recipe: ForecastRecipe, width: int, targets: int) -> None:
        super().__init__()
        self.lookback, self.segment, self.targets = recipe.lookback, recipe.segment, targets
        self.state_size = recipe.lookback * targets
        self.embed = nn.Sequential(nn.Linear(recipe.segment, recipe.hidden), nn.ReLU())
        self.stack = RecurrentStack(
            recipe.cell,
            recipe.hidden,
            recipe.hidden,
            recipe.layers,
            dropout=recipe.dropout,
            taps=recipe.taps,
        )
        self.head = Head(recipe.hidden, recipe.horizon, 1)

    def forward(self, x: Tensor, state: Tensor, miss: Tensor) -> tuple[Tensor, Tensor]:
        """One step. `x` is each target's change, so the past is kept as it differs from now."""
        past = torch.unflatten(state, 1, (self.targets, self.lookback))[:, :, 1:] - x[0, :, :, None]
        past = torch.cat([past, torch.zeros_like(past[:, :, :1])], 2)
        return self.read(past), past.flatten(1)

    def read(self, past: Tensor) -> Tensor:
        """[batch, targets, lookback]"""
        x = self.embed(
            past.reshape(-1, self.lookback // self.segment, self.segment).transpose(0, 1)
        )
        lengths = torch.full_like(x[0, :, 0], len(x), dtype=torch.int32)
        y = self.stack.dropout(self.stack.each_layer(x, lengths)[-1][-1:])
        return torch.unflatten(self.head(y)[..., 0], 1, (-1, self.targets)).permute(0, 1, 3, 4, 2)
