"""The forecaster's network: from scaled rows with gaps to estimates, intervals and surprise."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recurra.export.spec import GraphSpec
from recurra.tasks.forecast import backbones
from recurra.tasks.forecast.recipe import ForecastRecipe

_NARROWEST = 1e-6  # spread, in deviations


class Answer(NamedTuple):
    """Each is [time, batch, horizon, targets]."""

    estimate: Tensor
    below: Tensor  # how far the interval reaches
    above: Tensor


class Forecaster(nn.Module):
    """A forecast is the last value plus a change, so that it follows a trend past the training
    range. A simulation is the value itself, from this row's inputs and the last row's targets."""

    def __init__(self, recipe: ForecastRecipe, change: Tensor) -> None:
        """`change` is the usual size of one over each horizon: [horizon, targets]."""
        super().__init__()
        assert recipe.fitted
        self.simulate, self.feeds_back = recipe.simulate, recipe.feeds_back
        self.targets, self.columns = len(recipe.fitted.targets), len(recipe.fitted.columns)
        self.change = nn.Parameter(change, requires_grad=False)
        kind: Any = backbones.Windowed if recipe.lookback else backbones.Recurrent
        self.kind = backbones.Lagged if recipe.cell in ("linear", "narx") else kind
        extra = (2 - recipe.simulate + recipe.feedback) * (self.kind is backbones.Recurrent)
        self.body: Any = self.kind(recipe, self.columns + extra * self.targets, self.targets)

    @property
    def sizes(self) -> list[int]:
        """Of the state's parts: the last values; whether each target is known; the last answer's
        first step; and the body's own."""
        return [self.columns, *[self.targets] * 4, self.body.state_size]

    def forward(self, rows: Tensor, state: Tensor) -> tuple[Answer, Tensor]:
        """`rows` are as `Scaling` makes them: [time, batch, 2 * columns]."""
        if len(rows) > 1 and (self.feeds_back or self.kind is backbones.Windowed):
            answers = []
            for row in rows:
                answer, state = self(row[None], state)
                answers.append(answer)
            return Answer(*map(torch.cat, zip(*answers, strict=True))), state

        count, (values, seen) = self.targets, rows.chunk(2, 2)
        held, known, expected, _, _, inner = torch.split(state, self.sizes, 1)
        guess = self.feeds_back and not self.simulate
        values = _filled(values, seen, torch.cat([expected, held[:, count:]], 1) if guess else held)
        y, inputs, seen = values[..., :count], values[..., count:], seen[..., :count]
        before = _shifted(y, held[:, :count])
        if self.simulate:
            was_known, now_known = _shifted(seen, known), seen
            features = [before if self.feeds_back else before * was_known, inputs]
            features += [was_known, *[expected[None]] * self.feeds_back]
        else:
            now_known = _filled(seen, seen, known)
            moved = (y - before) * _shifted(now_known, known) / self.change[0]
            features = [y, inputs]
            if self.kind is backbones.Recurrent:
                features = [torch.tanh(y / 2), inputs, moved, seen - 1]
                features += [(expected - y) * known / self.change[0]] * self.feeds_back
        features = features[:2] if self.kind is backbones.Lagged else features
        x = (
            moved
            if self.kind is backbones.Windowed
            else torch.cat([f for f in features if f.shape[2]], 2)
        )
        raw, inner = self.body(x, inner, (expected - y[0]) * seen[0] * known / self.change[0])
        answer = self.answer(raw, y)
        last = [part[-1, :, 0] for part in answer]
        held = values[-1]
        if self.simulate:
            held = torch.cat([_filled(y[-1:], seen[-1:], last[0])[0], held[:, count:]], 1)
        return answer, torch.cat([held, now_known[-1], *last, inner], 1)

    def answer(self, raw: Tensor, last: Tensor) -> Answer:
        estimate, below, above = (part[:, :, 0] for part in raw.chunk(3, 2))
        estimate = estimate if self.simulate else last[:, :, None] + estimate * self.change
        spreads = (_softly_positive(one) * self.change + _NARROWEST for one in (below, above))
        return Answer(estimate, *spreads)

    def graphs(self, adapts: bool) -> dict[str, GraphSpec]:
        def sample(time: int, batch: int) -> tuple[Tensor, Tensor]:
            seen = (torch.rand(1, batch, self.columns) < 0.8).float()
            rows = torch.cat([torch.randn(seen.shape) * seen, seen], 2)
            return rows, torch.rand(batch, sum(self.sizes)) / 2 + 0.1

        inputs = {"x": {1: "batch"}, "state": {0: "batch"}}
        return {"step": GraphSpec(_Step(self, adapts), inputs, ["y", "next_state"], sample)}


def _softly_positive(x: Tensor) -> Tensor:
    """Like softplus, in operators that round alike wherever a value lies in a batch."""
    return torch.relu(x) + torch.sigmoid(2 * x)


def _filled(values: Tensor, seen: Tensor, start: Tensor) -> Tensor:
    """Each value that is not seen is the last that was, or else `start`."""
    if len(values) == 1:
        return values * seen + start * (1 - seen)
    steps = torch.arange(1, len(values) + 1, device=values.device)[:, None, None]
    return torch.cat([start[None], values]).gather(0, (steps * seen.long()).cummax(0).values)


def _shifted(values: Tensor, start: Tensor) -> Tensor:
    return start[None] if len(values) == 1 else torch.cat([start[None], values[:-1]])


class _Step(nn.Module):
    """`y` holds the estimates, the low and the high ends, the surprise, and for a model that adapts
    whether it was reset."""

    def __init__(self, network: Forecaster, adapts: bool) -> None:
        super().__init__()
        self.network, self.adapts = network, adapts

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        (estimate, below, above), after = network(x, state)
        # A simulation is surprised by the row that it estimates, and a forecast by the next.
        _, known, expected, under, over, _ = torch.split(
            after if network.simulate else state, network.sizes, 1
        )
        values, seen = (side[0, :, : network.targets] for side in x.chunk(2, 2))
        spreads = (one.clamp(min=_NARROWEST) for one in (under, over))
        misses = map(torch.div, (expected - values, values - expected), spreads)
        surprise = (torch.maximum(*misses) * seen * known).amax(1, keepdim=True)
        parts = [part[0].flatten(1) for part in (estimate, estimate - below, estimate + above)]
        return torch.cat([*parts, surprise, *[after[:, -1:]] * self.adapts], 1)[None], after
