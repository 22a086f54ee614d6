"""The forecaster's network: from scaled rows with gaps to estimates, intervals and surprise."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recurra.export.spec import GraphSpec
from recurra.tasks.forecast import backbones
from recurra.tasks.forecast.recipe import ForecastRecipe

_MIN_SPREAD = 1e-6  # in standard deviations


class Prediction(NamedTuple):
    """An estimate with its prediction interval. Each part is [time, batch, horizon, targets]."""

    estimate: Tensor
    below: Tensor  # how far the interval reaches
    above: Tensor


class _State(NamedTuple):
    """The parts of a stream's row of state, in their stored order."""

    values: Tensor  # the last value of each column
    known: Tensor  # whether each target has been observed
    estimate: Tensor  # this and the next two: the first step of the last prediction
    below: Tensor
    above: Tensor
    backbone: Tensor


class Forecaster(nn.Module):
    """Fills gaps, makes features, and runs a backbone to forecast or simulate the targets.

    A forecast is the last value plus a change, so that it follows a trend past the training range.
    A simulation is the value itself, from this row's inputs and the last row's targets.
    """

    def __init__(self, recipe: ForecastRecipe, change: Tensor) -> None:
        """`change` is a target's typical change over each horizon: [horizon, targets]."""
        super().__init__()
        assert recipe.fitted
        self.simulate, self.feeds_back = recipe.simulate, recipe.feeds_back
        self.targets, self.columns = len(recipe.fitted.targets), len(recipe.fitted.columns)
        self.change = nn.Parameter(change, requires_grad=False)
        kind: type[nn.Module] = backbones.Windowed if recipe.lookback else backbones.Recurrent
        self.kind = backbones.Lagged if recipe.cell in ("linear", "narx") else kind
        extra = (2 - recipe.simulate + recipe.feedback) * (self.kind is backbones.Recurrent)
        # The backbone. Its attribute's name is a key of stored weights.
        self.body: Any = self.kind(recipe, self.columns + extra * self.targets, self.targets)

    @property
    def sizes(self) -> list[int]:
        """The width of each part of the state, in the order of `_State`."""
        return [self.columns, *[self.targets] * 4, self.body.state_size]

    def forward(self, rows: Tensor, state: Tensor) -> tuple[Prediction, Tensor]:
        """Predict from `Scaling`'s rows, [time, batch, 2 * columns], and step the state."""
        if len(rows) > 1 and (self.feeds_back or self.kind is backbones.Windowed):
            predictions = []
            for row in rows:
                prediction, state = self(row[None], state)
                predictions.append(prediction)
            return Prediction(*map(torch.cat, zip(*predictions, strict=True))), state

        count, (values, seen) = self.targets, rows.chunk(2, 2)
        last = _State(*torch.split(state, self.sizes, 1))
        held, known, expected = last.values, last.known, last.estimate
        imputes = self.feeds_back and not self.simulate
        fill = torch.cat([expected, held[:, count:]], 1) if imputes else held
        values = _forward_filled(values, seen, fill)
        y, inputs, seen = values[..., :count], values[..., count:], seen[..., :count]
        before = _shifted(y, held[:, :count])
        if self.simulate:
            was_known, now_known = _shifted(seen, known), seen
            features = [before if self.feeds_back else before * was_known, inputs]
            features += [was_known, *[expected[None]] * self.feeds_back]
        else:
            now_known = _forward_filled(seen, seen, known)
            moved = (y - before) * _shifted(now_known, known) / self.change[0]
            features = [y, inputs]
            if self.kind is backbones.Recurrent:
                features = [torch.tanh(y / 2), inputs, moved, seen - 1]
                features += [(expected - y) * known / self.change[0]] * self.feeds_back
        features = features[:2] if self.kind is backbones.Lagged else features
        features = [f for f in features if f.shape[2]]
        x = moved if self.kind is backbones.Windowed else torch.cat(features, 2)
        error = (expected - y[0]) * seen[0] * known / self.change[0]
        raw, inner = self.body(x, last.backbone, error)
        prediction = self.to_prediction(raw, y)
        estimate, below, above = (part[-1, :, 0] for part in prediction)
        held = values[-1]
        if self.simulate:
            held = torch.cat([_forward_filled(y[-1:], seen[-1:], estimate)[0], held[:, count:]], 1)
        return prediction, torch.cat([held, now_known[-1], estimate, below, above, inner], 1)

    def to_prediction(self, raw: Tensor, last: Tensor) -> Prediction:
        """Scale the backbone's raw outputs into a prediction, given the targets' `last` values."""
        estimate, below, above = (part[:, :, 0] for part in raw.chunk(3, 2))
        estimate = estimate if self.simulate else last[:, :, None] + estimate * self.change
        spreads = (_softly_positive(one) * self.change + _MIN_SPREAD for one in (below, above))
        return Prediction(estimate, *spreads)

    def graphs(self, adapts: bool) -> dict[str, GraphSpec]:
        """Describe the step graph to export. `adapts` adds the reset flag to its output."""

        def sample(time: int, batch: int) -> tuple[Tensor, Tensor]:
            seen = (torch.rand(1, batch, self.columns) < 0.8).float()
            rows = torch.cat([torch.randn(seen.shape) * seen, seen], 2)
            return rows, torch.rand(batch, sum(self.sizes)) / 2 + 0.1

        inputs = {"x": {1: "batch"}, "state": {0: "batch"}}
        return {"step": GraphSpec(_Step(self, adapts), inputs, ["y", "next_state"], sample)}


def _softly_positive(x: Tensor) -> Tensor:
    """Approximate softplus, with operators that round alike wherever a value lies in a batch."""
    return torch.relu(x) + torch.sigmoid(2 * x)


def _forward_filled(values: Tensor, seen: Tensor, start: Tensor) -> Tensor:
    """Replace each value that is not `seen` by the last that was, or else by `start`."""
    if len(values) == 1:
        return values * seen + start * (1 - seen)
    steps = torch.arange(1, len(values) + 1, device=values.device)[:, None, None]
    return torch.cat([start[None], values]).gather(0, (steps * seen.long()).cummax(0).values)


def _shifted(values: Tensor, start: Tensor) -> Tensor:
    """Delay the values by one step, beginning with `start`."""
    return start[None] if len(values) == 1 else torch.cat([start[None], values[:-1]])


class _Step(nn.Module):
    """The exported step. Its `y` joins the estimates, the intervals' ends and the surprise.

    Surprise is a row's error in units of the interval's spread. A model that adapts also appends
    whether it was reset.
    """

    def __init__(self, network: Forecaster, adapts: bool) -> None:
        super().__init__()
        self.network, self.adapts = network, adapts

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        (estimate, below, above), after = network(x, state)
        # A simulation is surprised by the row that it estimates, and a forecast by the next.
        last = _State(*torch.split(after if network.simulate else state, network.sizes, 1))
        values, seen = (side[0, :, : network.targets] for side in x.chunk(2, 2))
        spreads = (one.clamp(min=_MIN_SPREAD) for one in (last.below, last.above))
        misses = map(torch.div, (last.estimate - values, values - last.estimate), spreads)
        surprise = (torch.maximum(*misses) * seen * last.known).amax(1, keepdim=True)
        parts = [part[0].flatten(1) for part in (estimate, estimate - below, estimate + above)]
        return torch.cat([*parts, surprise, *[after[:, -1:]] * self.adapts], 1)[None], after
