"""Making and saving a plot. It needs the `plot` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recurra.core.errors import BadInput


@contextmanager
def panels(path: str, count: int = 1) -> Iterator[list[Any]]:
    """Yield `count` axes, one above the other, and save the figure to `path` as the block ends."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.6 + 2.4 * count), dpi=100, layout="constrained")
    with rc_context({"axes.grid": True, "grid.alpha": 0.25}):
        yield list(figure.subplots(count, squeeze=False, sharex=True)[:, 0])
    try:
        figure.savefig(path)
    except ValueError as error:
        raise BadInput(f"cannot save {path}: {error}") from error
