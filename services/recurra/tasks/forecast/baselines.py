"""What a forecaster has to beat: the last value repeated, and a linear model of the last few.

All values here are scaled: [rows, targets and then inputs], with NaN for those that are missing.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from recurra.series.scaling import Doubles

_LAGS, _SIMULATED_LAGS, _RIDGE = 48, 4, 1e-4


def filled(values: Doubles) -> Doubles:
    """Each gap holds the last value before it, or the mean."""
    last = np.maximum.accumulate(np.isfinite(values) * np.arange(len(values))[:, None])
    return np.nan_to_num(np.take_along_axis(values, last, 0))


def _lagged(values: Doubles, lags: int) -> Doubles:
    """[rows, columns, lags], ending at each row."""
    return sliding_window_view(np.pad(values, [(lags - 1, 0), (0, 0)], "edge"), lags, 0)


def _drive(values: Doubles, targets: int) -> Doubles:
    """What a simulation has from its inputs at each row, and a 1."""
    inputs = _lagged(values[:, targets:], _SIMULATED_LAGS).reshape(len(values), -1)
    return np.pad(inputs, [(0, 0), (0, 1)], constant_values=1)


def fit_linear(every: Sequence[Doubles], targets: int, simulate: bool) -> list[list[float]]:
    """Ridge regression of each target on its own past and, in simulation, on the inputs."""
    total = sum(map(len, every))
    lags = _SIMULATED_LAGS if simulate else max(1, min(_LAGS, total // 10))
    fitted = []
    for target in range(targets):
        products: Doubles | float = 0.0
        for values in every:
            full = filled(values)
            more = _drive(full, targets)[1:] if simulate else np.ones((len(full) - 1, 1))
            rows = np.hstack([_lagged(full, lags)[:-1, target], more, values[1:, target, None]])
            rows = rows[np.isfinite(rows[:, -1])]
            products = products + rows.T @ rows
        assert isinstance(products, np.ndarray)
        ridge = _RIDGE * total * np.eye(len(products) - 1) * (0.01 if simulate else 1)
        fitted.append(np.linalg.solve(products[:-1, :-1] + ridge, products[:-1, -1]).tolist())
    return fitted


def forecasts(values: Doubles, linear: Doubles, first: int, horizon: int) -> dict[str, Doubles]:
    """From each row from `first` on: [rows, horizon, targets]."""
    windows = _lagged(filled(values)[:, : len(linear)], linear.shape[1] - 1)[first:]
    last, steps = windows[:, None, :, -1].repeat(horizon, 1), []
    for _ in range(horizon):
        steps.append(np.einsum("rtl,tl->rt", windows, linear[:, :-1]) + linear[:, -1])
        windows = np.concatenate([windows[..., 1:], steps[-1][..., None]], 2)
    return {"repeat_last": last, "linear": np.stack(steps, 1)}


def simulations(values: Doubles, linear: Doubles, first: int) -> dict[str, Doubles]:
    """Of each row from `first` on, with no target seen from there: [rows, 1, targets]."""
    targets, full = len(linear), filled(values)
    start = (
        _lagged(full[:, :targets], _SIMULATED_LAGS)[first - 1]
        if first
        else np.zeros((targets, _SIMULATED_LAGS))
    )
    window, steps = start, []
    for drive in _drive(full, targets)[first:] @ linear[:, _SIMULATED_LAGS:].T:
        steps.append(np.clip((window * linear[:, :_SIMULATED_LAGS]).sum(1) + drive, -1e9, 1e9))
        window = np.column_stack([window[:, 1:], steps[-1]])
    return {
        "repeat_last": np.tile(start[:, -1], (len(steps), 1, 1)),
        "linear": np.array(steps)[:, None],
    }
