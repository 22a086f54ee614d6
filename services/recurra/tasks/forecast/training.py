"""The forecaster's side of training.

It learns from stretches of rows that start at random places, each from a fresh state. Full
backpropagation takes a stretch at once. The other methods take `bptt` rows a step and carry the
state on: truncated backpropagation with no gradient, and RTRL with its sensitivities.
"""

import copy
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from recurra.core.errors import BadInput
from recurra.export.spec import GraphSpec
from recurra.metrics.regression import MSE
from recurra.nn.batching import FEWEST_BATCHES
from recurra.nn.carried import CarriedState
from recurra.series.scaling import Doubles, Scaling, fit_scale
from recurra.tasks.forecast import backbones, baselines, scoring
from recurra.tasks.forecast.data import Series
from recurra.tasks.forecast.network import Answer, Forecaster
from recurra.tasks.forecast.recipe import Fitted, ForecastRecipe

_HIDDEN_SHARE = 0.01  # of values, so that the network learns what to make of a gap
_DEV_TRIALS = 64

# A line for each place in the batch: its number, the stretch's first row and its end, the step
# within the stretch, and for how many rows a simulation sees its targets.
Batch = NDArray[np.int64]


def fit_preprocessing(
    recipe: ForecastRecipe, train: Sequence[Series], dev: Sequence[Series]
) -> tuple[ForecastRecipe, list[Series], list[Series]]:
    """Fit the scaling and the linear baseline, on the training part alone."""
    _, targets, inputs, *_ = train[0]
    mean, scale = fit_scale(
        [row for one in train for row in one.rows] or train[0].rows, targets + inputs
    )
    fitted = Fitted(targets=targets, inputs=inputs, mean=mean, scale=scale)
    recipe = recipe.model_copy(update={"fitted": fitted, "target_columns": "", "input_columns": ""})
    train, dev = (
        [one._replace(recipe=recipe) for one in part if one.rows] for part in (train, dev)
    )
    fitted.linear = baselines.fit_linear(
        list(map(scoring.scaled, train)), len(targets), recipe.simulate
    )
    return recipe, train, dev


class ForecastTraining:
    dev_metric = MSE

    def __init__(
        self,
        recipe: ForecastRecipe,
        train: Sequence[Series],
        dev: Sequence[Series],
        base: Mapping[str, bytes] | None = None,
    ):
        assert recipe.fitted
        self._recipe, fitted, self._targets = recipe, recipe.fitted, len(recipe.fitted.targets)
        self._unit = Scaling(fitted.columns, [0.0], [1.0])
        every = [scoring.scaled(one) for one in train if len(one.rows) > 1]
        if not any(len(one) > recipe.horizon for one in every):
            raise BadInput("no series has a part to train on that is longer than the horizon")
        trials = scoring.all_trials(dev)
        self._dev = trials[:: math.ceil(len(trials) / _DEV_TRIALS)]
        self._ends = np.cumsum([len(one) for one in every])
        self._starts = self._ends - [len(one) for one in every]
        self._rows = self._as_rows(np.concatenate(every))
        self._held = torch.tensor(np.concatenate([baselines.filled(one) for one in every])).float()

        self.forecaster = Forecaster(recipe, self._usual_changes(every))
        self._learner, self._served = self.forecaster, self.forecaster
        if recipe.method == "rtrl":
            self._learner = _with_body(
                self.forecaster, backbones.RealTime(recipe, self.forecaster.body)
            )
        if recipe.adapt:
            self._served = _with_body(
                self.forecaster, backbones.Adapting(recipe, self.forecaster.body)
            )
        longest = int((self._ends - self._starts).max())
        self._stretch = min(recipe.stretch_rows or longest, longest)
        self._span = self._stretch if recipe.method == "full" else min(recipe.bptt, self._stretch)
        self._carried = CarriedState(
            0 if recipe.lookback else recipe.batch_size, sum(self._learner.sizes)
        )
        self.network = nn.ModuleList([self.forecaster, self._carried])
        missing = int((self._rows[:, len(fitted.columns) :] == 0).sum())
        self.summary = (
            f"{len(self._rows):,} rows of {', '.join(fitted.targets):.300}"
            + f", with {', '.join(fitted.inputs):.300}" * bool(fitted.inputs)
            + f"; {missing:,} values are missing"
        )

    def _as_rows(self, values: Doubles) -> Tensor:
        return torch.from_numpy(self._unit.scaled(values))

    def _usual_changes(self, every: Sequence[Doubles]) -> Tensor:
        recipe, sizes = self._recipe, []
        if recipe.lookback or recipe.simulate:
            return torch.full((recipe.horizon, self._targets), 0.1 if recipe.simulate else 1.0)
        for steps in range(1, recipe.horizon + 1):
            changes = np.concatenate([one[steps:] - one[:-steps] for one in every])[
                :, : self._targets
            ]
            sizes.append(np.nansum(changes**2, 0) / np.isfinite(changes).sum(0).clip(1))
        return torch.tensor(np.array(sizes)).sqrt().clamp(min=1e-3).float()

    def batches(self, rng: np.random.Generator) -> list[Batch]:
        """About one pass over the rows, or more if there are few."""
        recipe, size, lengths = self._recipe, self._recipe.batch_size, self._ends - self._starts
        stretch, steps = (
            (1, 1) if recipe.lookback else (self._stretch, math.ceil(self._stretch / self._span))
        )
        groups = max(math.ceil(FEWEST_BATCHES / steps), len(self._rows) // (stretch * size))
        batches = []
        for _ in range(groups):
            series = rng.choice(len(lengths), size, p=lengths / lengths.sum())
            # Some hang over the series' ends and are moved inside, so that its ends are met too.
            room, reach = np.maximum(lengths[series] - stretch, 0), stretch // 4
            first = self._starts[series] + rng.integers(-reach, room + reach + 1).clip(0, room)
            warm = rng.integers(recipe.warm_rows // 4, recipe.warm_rows + 1, size)
            fixed = np.arange(size), first, self._ends[series]
            batches += [np.stack([*fixed, np.full(size, step), warm], 1) for step in range(steps)]
        return batches

    def loss(self, batch: Batch, device: torch.device) -> Tensor:
        recipe, count, columns = self._recipe, self._targets, self.forecaster.columns
        (places, first, end, _, warm), step = torch.tensor(batch).T, int(batch[0, 3])
        within = step * self._span + torch.arange(1 if recipe.lookback else self._span)[:, None]
        at = first + within  # [time, batch]
        if recipe.lookback:
            starts = torch.tensor(self._starts[self._ends.searchsorted(batch[:, 2])])
            answer = self._from_windows(self._held, at[0], starts, device)
        else:
            rows = self._rows_at(at, end)
            shown = torch.rand(*at.shape, columns) >= _HIDDEN_SHARE
            if recipe.simulate:
                shown = torch.ones_like(shown)
                shown[..., :count] = (within < warm)[..., None]
            rows, state = (
                (rows * shown.repeat(1, 1, 2)).to(device),
                self._carried.before(step, places),
            )
            answer, state = self._learner(rows, state)
            self._carried.keep(step, places, state)
        ahead = torch.arange(recipe.horizon) + (not recipe.simulate)
        truth, known = (
            one[..., :count]
            for one in self._rows_at(at[..., None] + ahead, end[:, None]).to(device).chunk(2, -1)
        )
        error = truth - answer.estimate
        losses = error.square() if recipe.loss == "mse" else error.abs()
        tail = (1 - recipe.coverage) / 2
        for past in error.detach() - answer.above, -error.detach() - answer.below:
            losses = losses + torch.maximum(past * (1 - tail), -past * tail)  # the pinball loss
        return (losses * known).sum() / known.sum().clamp(min=1)

    def _rows_at(self, at: Tensor, end: Tensor) -> Tensor:
        """Past the end of its series, a row is all gaps."""
        return self._rows[torch.minimum(at, end - 1)] * (at < end)[..., None]

    def _from_windows(
        self, held: Tensor, at: Tensor, starts: Tensor, device: torch.device
    ) -> Answer:
        back = torch.arange(1 - self._recipe.lookback, 1)
        past = held[torch.maximum(at[:, None] + back, starts[:, None])].transpose(1, 2).to(device)
        last = past[:, :, -1]
        return self.forecaster.answer(self.forecaster.body.read(past - last[..., None]), last[None])

    def dev_score(self, device: torch.device) -> float:
        """The mean squared error, in deviations."""
        total = count = 0.0
        for given, first, truth in self._dev:
            if self._recipe.lookback:
                held, at = (
                    torch.tensor(baselines.filled(given)).float(),
                    torch.arange(first, len(given)),
                )
                estimate = self._from_windows(held, at, at * 0, device).estimate[0]
            else:
                state = torch.zeros(1, sum(self.forecaster.sizes), device=device)
                answer, _ = self.forecaster(self._as_rows(given)[:, None].to(device), state)
                estimate = answer.estimate[first:, 0]
            errors = np.nan_to_num(estimate.cpu().numpy(), nan=1e9) - truth
            total, count = total + np.nansum(errors**2), count + np.isfinite(truth).sum()
        return float(total / count)

    def graphs(self) -> dict[str, GraphSpec]:
        return self._served.graphs(self._recipe.adapt)

    def codec_files(self) -> dict[str, bytes]:
        return {}


def _with_body(network: Forecaster, body: nn.Module) -> Forecaster:
    """It shares the weights."""
    other = copy.copy(network)
    other._modules = {"body": body}
    return other
