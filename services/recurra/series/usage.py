"""Describing a model of time series to its users."""

import csv
import io
import math
from collections.abc import Sequence

from recurra.series.tables import SeriesRecipe

_EXAMPLE_ROWS, _PERIOD_ROWS = 48, 24
_MAX_EXAMPLE_VALUES = 4096  # so that a list of models stays small


def example_table(columns: Sequence[str], mean: Sequence[float], scale: Sequence[float]) -> str:
    """Return made-up rows as CSV: a sine wave for each column, within its training range."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    for row in range(min(_EXAMPLE_ROWS, _MAX_EXAMPLE_VALUES // len(columns))):
        angle = math.tau * row / _PERIOD_ROWS
        writer.writerow(
            f"{centre + spread * math.sin(angle + column):.5g}"
            for column, (centre, spread) in enumerate(zip(mean, scale, strict=True))
        )
    return text.getvalue()


def row_limits(recipe: SeriesRecipe) -> tuple[str, ...]:
    """Say what a model asks of its rows."""
    gaps = "refused" if recipe.gaps == "refuse" else "allowed"
    return (f"Rows must be as far apart in time as in training. Missing values are {gaps}.",)
