"""The baselines that a forecaster has to beat: the last value, and linear autoregression.

All values here are scaled: [rows, targets and then inputs], with NaN for those that are missing.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from recurra.series.scaling import Doubles

_LAGS, _SIMULATED_LAGS, _RIDGE = 48, 4, 1e-4


def forward_filled(values: Doubles) -> Doubles:
    """Fill each gap with the last value before it, or with the mean if there is none."""
    last = np.maximum.accumulate(np.isfinite(values) * np.arange(len(values))[:, None])
    return np.nan_to_num(np.take_along_axis(values, last, 0))


def _lagged(values: Doubles, lags: int) -> Doubles:
    """Return the window of `lags` rows that ends at each row, as [rows, columns, lags]."""
    return sliding_window_view(np.pad(values, [(lags - 1, 0), (0, 0)], "edge"), lags, 0)


def _input_features(values: Doubles, targets: int) -> Doubles:
    """Return a simulation's regressors at each row: the lagged inputs, and a 1."""
    inputs = _lagged(values[:, targets:], _SIMULATED_LAGS).reshape(len(values), -1)
    return np.pad(inputs, [(0, 0), (0, 1)], constant_values=1)


def fit_linear(every: Sequence[Doubles], targets: int, simulate: bool) -> list[list[float]]:
    """Fit a ridge regression of each target on its past and, for simulation, on the inputs."""
    total = sum(map(len, every))
    lags = _SIMULATED_LAGS if simulate else max(1, min(_LAGS, total // 10))
    fitted = []
    for target in range(targets):
        products: Doubles | float = 0.0
        for values in every:
            full = forward_filled(values)
            more = _input_features(full, targets) if simulate else np.ones((len(full), 1))
            rows = np.hstack([_lagged(full, lags)[:-1, target], more[1:], values[1:, target, None]])
            rows = rows[np.isfinite(rows[:, -1])]
            products = products + rows.T @ rows
        assert isinstance(products, np.ndarray)
        ridge = _RIDGE * total * np.eye(len(products) - 1) * (0.01 if simulate else 1)
        fitted.append(np.linalg.solve(products[:-1, :-1] + ridge, products[:-1, -1]).tolist())
    return fitted


def forecasts(values: Doubles, linear: Doubles, first: int, horizon: int) -> dict[str, Doubles]:
    """Return each baseline's forecasts from row `first` on, as [rows, horizon, targets]."""
    windows = _lagged(forward_filled(values)[:, : len(linear)], linear.shape[1] - 1)[first:]
    last, steps = windows[:, None, :, -1].repeat(horizon, 1), []
    for _ in range(horizon):
        steps.append(np.einsum("rtl,tl->rt", windows, linear[:, :-1]) + linear[:, -1])
        windows = np.concatenate([windows[..., 1:], steps[-1][..., None]], 2)
    return {"repeat_last": last, "linear": np.stack(steps, 1)}


def simulations(values: Doubles, linear: Doubles, first: int) -> dict[str, Doubles]:
    """Return each baseline's free run from row `first` on, as [rows, 1, targets]."""
    targets, full = len(linear), forward_filled(values)
    start = np.zeros((targets, _SIMULATED_LAGS))
    if first:
        start = _lagged(full[:, :targets], _SIMULATED_LAGS)[first - 1]
    window, steps = start, []
    for drive in _input_features(full, targets)[first:] @ linear[:, _SIMULATED_LAGS:].T:
        steps.append(np.clip((window * linear[:, :_SIMULATED_LAGS]).sum(1) + drive, -1e9, 1e9))
        window = np.column_stack([window[:, 1:], steps[-1]])
    last = np.tile(start[:, -1], (len(steps), 1, 1))
    return {"repeat_last": last, "linear": np.array(steps)[:, None]}
