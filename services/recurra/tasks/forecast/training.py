"""Training a forecaster: batches, the loss and the dev score.

It learns from stretches of rows that start at random rows, each from a fresh state. Full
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
from recurra.tasks.forecast.network import Forecaster, Prediction
from recurra.tasks.forecast.recipe import Fitted, ForecastRecipe

_VALUE_DROPOUT = 0.01  # the fraction of values hidden, so that the network learns to handle gaps
_DEV_BACKTESTS = 64

# A line for each slot in the batch: its number, the stretch's first row, its series' end, the step
# within the stretch, and for how many rows a simulation sees its targets.
Batch = NDArray[np.int64]


def fit_preprocessing(
    recipe: ForecastRecipe, train: Sequence[Series], dev: Sequence[Series]
) -> tuple[ForecastRecipe, list[Series], list[Series]]:
    """Fit the scaling and the linear baseline, on the training part alone."""
    targets, inputs = train[0].targets, train[0].inputs
    mean, scale = fit_scale(np.concatenate([one.rows for one in train]), targets + inputs)
    fitted = Fitted(targets=targets, inputs=inputs, mean=mean, scale=scale)
    recipe = recipe.model_copy(update={"fitted": fitted, "target_columns": "", "input_columns": ""})
    train = [one._replace(recipe=recipe) for one in train if len(one.rows)]
    dev = [one._replace(recipe=recipe) for one in dev if len(one.rows)]
    scaled = [one.scaled() for one in train]
    fitted.linear = baselines.fit_linear(scaled, len(targets), recipe.simulate)
    return recipe, train, dev


class ForecastTraining:
    """A forecaster with its training data, as the training loop drives it."""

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
        every = [one.scaled() for one in train if len(one.rows) > 1]
        if not any(len(one) > recipe.horizon for one in every):
            raise BadInput("no series has a part to train on that is longer than the horizon")
        backtests = scoring.backtests(dev)
        self._dev = backtests[:: math.ceil(len(backtests) / _DEV_BACKTESTS)]
        self._ends = np.cumsum([len(one) for one in every])
        self._starts = self._ends - [len(one) for one in every]
        self._rows = self._as_rows(np.concatenate(every))
        self._filled = torch.cat(list(map(_filled_tensor, every)))

        self.forecaster = plain = Forecaster(recipe, self._usual_changes(every))
        self._learner = self._served = plain
        if recipe.method == "rtrl":
            self._learner = _with_backbone(plain, backbones.RealTime(recipe, plain.body))
        if recipe.adapt:
            self._served = _with_backbone(plain, backbones.Adapting(recipe, plain.body))
        longest = int((self._ends - self._starts).max())
        self._stretch = min(recipe.stretch_rows or longest, longest)
        self._span = self._stretch if recipe.method == "full" else min(recipe.bptt, self._stretch)
        slots = 0 if recipe.lookback else recipe.batch_size
        self._carried = CarriedState(slots, sum(self._learner.sizes))
        self.network = nn.ModuleList([self.forecaster, self._carried])
        missing = int((self._rows[:, len(fitted.columns) :] == 0).sum())
        self.summary = (
            f"{len(self._rows):,} rows of {', '.join(fitted.targets):.300}"
            + f", with {', '.join(fitted.inputs):.300}" * bool(fitted.inputs)
            + f"; {missing:,} values are missing"
        )

    def _as_rows(self, values: Doubles) -> Tensor:
        """Turn scaled values into the network's input, which has a mask in place of NaN."""
        return torch.from_numpy(self._unit.scaled(values))

    def _usual_changes(self, every: Sequence[Doubles]) -> Tensor:
        """Return each target's root mean square change over each horizon: [horizon, targets]."""
        recipe, sizes = self._recipe, []
        if recipe.lookback or recipe.simulate:
            return torch.full((recipe.horizon, self._targets), 0.1 if recipe.simulate else 1.0)
        for steps in range(1, recipe.horizon + 1):
            changes = np.concatenate([one[steps:] - one[:-steps] for one in every])
            changes = changes[:, : self._targets]
            sizes.append(np.nansum(changes**2, 0) / np.isfinite(changes).sum(0).clip(1))
        return torch.tensor(np.array(sizes)).sqrt().clamp(min=1e-3).float()

    def batches(self, rng: np.random.Generator) -> list[Batch]:
        """Draw an epoch's batches: about one pass over the rows, or more if there are few."""
        recipe, size, lengths = self._recipe, self._recipe.batch_size, self._ends - self._starts
        stretch = 1 if recipe.lookback else self._stretch
        steps = math.ceil(stretch / self._span)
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
        """Return the estimate's mean loss, plus the pinball loss of the interval's two ends."""
        recipe, count, columns = self._recipe, self._targets, self.forecaster.columns
        slots, first, end, steps, warm = torch.tensor(batch).T
        step = int(steps[0])
        within = step * self._span + torch.arange(1 if recipe.lookback else self._span)[:, None]
        at = first + within  # [time, batch]
        if recipe.lookback:
            starts = torch.tensor(self._starts[self._ends.searchsorted(end.numpy())])
            prediction = self._from_windows(self._filled, at[0], starts, device)
        else:
            rows = self._rows_at(at, end)
            shown = torch.rand(*at.shape, columns) >= _VALUE_DROPOUT
            if recipe.simulate:
                shown = torch.ones_like(shown)
                shown[..., :count] = (within < warm)[..., None]
            rows = (rows * shown.repeat(1, 1, 2)).to(device)
            state = self._carried.before(step, slots)
            prediction, state = self._learner(rows, state)
            self._carried.keep(step, slots, state)
        ahead = torch.arange(recipe.horizon) + (not recipe.simulate)
        future = self._rows_at(at[..., None] + ahead, end[:, None]).to(device)
        truth, known = (one[..., :count] for one in future.chunk(2, -1))
        error = truth - prediction.estimate
        losses = error.square() if recipe.loss == "mse" else error.abs()
        tail = (1 - recipe.coverage) / 2
        for past in error.detach() - prediction.above, -error.detach() - prediction.below:
            losses = losses + torch.maximum(past * (1 - tail), -past * tail)  # the pinball loss
        return (losses * known).sum() / known.sum().clamp(min=1)

    def _rows_at(self, at: Tensor, end: Tensor) -> Tensor:
        """Return the rows at these indices. Past the `end` of its series, a row is all gaps."""
        return self._rows[torch.minimum(at, end - 1)] * (at < end)[..., None]

    def _from_windows(
        self, filled: Tensor, at: Tensor, starts: Tensor, device: torch.device
    ) -> Prediction:
        """Predict from the look-back windows that end `at` these rows, padded before `starts`."""
        back = torch.arange(1 - self._recipe.lookback, 1)
        past = filled[torch.maximum(at[:, None] + back, starts[:, None])].transpose(1, 2).to(device)
        last = past[:, :, -1]
        raw = self.forecaster.body.read(past - last[..., None])
        return self.forecaster.to_prediction(raw, last[None])

    def dev_score(self, device: torch.device) -> float:
        """Return the mean squared error on the dev part, in scaled units."""
        total = count = 0.0
        for given, first, truth in self._dev:
            if self._recipe.lookback:
                filled, at = _filled_tensor(given), torch.arange(first, len(given))
                estimate = self._from_windows(filled, at, at * 0, device).estimate[0]
            else:
                state = torch.zeros(1, sum(self.forecaster.sizes), device=device)
                prediction, _ = self.forecaster(self._as_rows(given)[:, None].to(device), state)
                estimate = prediction.estimate[first:, 0]
            errors = np.nan_to_num(estimate.cpu().numpy(), nan=1e9) - truth
            total, count = total + np.nansum(errors**2), count + np.isfinite(truth).sum()
        return float(total / count)

    def graphs(self) -> dict[str, GraphSpec]:
        return self._served.graphs(self._recipe.adapt)

    def codec_files(self) -> dict[str, bytes]:
        return {}


def _filled_tensor(values: Doubles) -> Tensor:
    return torch.tensor(baselines.forward_filled(values)).float()


def _with_backbone(network: Forecaster, body: nn.Module) -> Forecaster:
    """Return a copy of the network that shares its weights but has another backbone."""
    other = copy.copy(network)
    other._modules = {"body": body}
    return other
