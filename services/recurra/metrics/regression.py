"""Errors of predicted numbers: forecasts, simulations and a graph's values."""

from recurra.metrics.base import Metric

MSE = Metric("mse", higher_is_better=False)
