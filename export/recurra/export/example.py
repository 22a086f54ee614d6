"""Finding the batch and time axes of a module's tensors, by running it on parts of an example."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.core.errors import BadInput
from recurra.export.compare import gap

Run = Callable[..., tuple[Tensor, ...]]  # takes the inputs and then the state, and returns likewise
Axes = list[dict[int, str]]  # for each tensor, which axes are "batch" and "time"
_MAX_CANDIDATES = 256


class TimeLoop(NamedTuple):
    """A module that loops over time in Python, and gives the same if it is run step by step."""

    output_axes: list[int | None]  # each output's time axis, or None if it is the last step's


def resized(leaves: Sequence[Tensor], axes: Axes, **sizes: int) -> tuple[Tensor, ...]:
    """Resample an example's own values into another shape, so that its ids stay valid."""
    made = []
    for leaf, free in zip(leaves, axes, strict=True):
        for axis, kind in free.items():
            if kind in sizes:
                leaf = leaf.index_select(axis, torch.randint(leaf.shape[axis], (sizes[kind],)))
        made.append(leaf + torch.rand_like(leaf) / 4 if leaf.is_floating_point() else leaf)
    return tuple(made)


def find_axes(run: Run, leaves: Sequence[Tensor], state_count: int) -> Axes:
    """Return each tensor's batch axis, and each input's time axis if the length may change."""
    axes = _batch_axes(run, leaves, state_count)
    sent = len(leaves) - state_count
    for time in dict.fromkeys(n for at, n in enumerate(leaves[0].shape) if at not in axes[0]):
        options = [
            _axes_of_size(leaf, time, free) for leaf, free in zip(leaves[:sent], axes, strict=False)
        ]
        for choice in islice(product(*options), _MAX_CANDIDATES if time > 1 else 0):
            timed = [
                free if at is None else free | {at: "time"}
                for free, at in zip(axes, [*choice, *[None] * state_count], strict=True)
            ]
            with suppress(Exception):  # the module does not take another size there
                if _keeps_state(run, resized(leaves, timed, time=time + 1), state_count):
                    return timed
    return axes


def _batch_axes(run: Run, leaves: Sequence[Tensor], state_count: int) -> Axes:
    """Return the axes on which one row, run alone, gives what it gives in the example's batch."""
    given = resized(leaves, [{}] * len(leaves))
    whole = run(*given)
    for first, batch in enumerate(leaves[0].shape[:2]):
        options = [_axes_of_size(leaf, batch) for leaf in leaves[1:]]
        for choice in islice(product([first], *options), _MAX_CANDIDATES if batch > 1 else 0):
            row = [_part(leaf, at, batch - 1) for leaf, at in zip(given, choice, strict=True)]
            with suppress(Exception):  # these are not the batch axes
                same = all(map(_is_last_row, run(*row), whole))
                if same and _keeps_state(run, row, state_count):
                    return [{} if at is None else {at: "batch"} for at in choice]
    raise BadInput(
        "the example needs a batch above 1, on the first or second axis of its first tensor, and "
        "each row must give alone what it gives in that batch"
    )


def _axes_of_size(leaf: Tensor, size: int, taken: Container[int] = ()) -> Sequence[int | None]:
    """Return the axes of this size that are not taken, or just None if there are none."""
    found = [at for at, length in enumerate(leaf.shape) if length == size and at not in taken]
    return found if found else (None,)


def _part(leaf: Tensor, axis: int | None, index: int) -> Tensor:
    return leaf if axis is None else leaf.narrow(axis, index, 1)


def _is_last_row(row: Tensor, whole: Tensor) -> bool:
    last = whole[tuple(slice(-size, None) for size in row.shape)]
    return row.ndim == whole.ndim and _close(row, last)


def _close(got: Tensor, wanted: Tensor) -> bool:
    return gap(got.numpy(), wanted.numpy()) <= 1e-4


def _keeps_state(run: Run, given: Sequence[Tensor], state_count: int) -> bool:
    """Return whether the state comes out in the shapes in which it went in."""
    result = run(*given)
    return all(result[-n].shape == given[-n].shape for n in range(1, state_count + 1))


class _CallCounter(TorchFunctionMode):
    """Counts the PyTorch functions that are called while it is entered."""

    calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        return func(*args, **kwargs or {})


def loops_over_time(run: Run, leaves: Sequence[Tensor], axes: Axes, time: int) -> bool:
    """Return whether a longer input takes more calls, so that an export would fix its length."""
    counts = set()
    for length in time, time + 1:
        given, counter = resized(leaves, axes, time=length), _CallCounter()
        with counter:
            run(*given)
        counts.add(counter.calls)
    return len(counts) > 1


def as_time_loop(
    run: Run, leaves: Sequence[Tensor], axes: Axes, state_count: int, time: int
) -> TimeLoop | None:
    """Describe the module as a loop, or return None unless single steps give what it does."""
    given, sent = resized(leaves, axes), len(leaves) - state_count
    time_axes = [next((at for at in free if free[at] == "time"), None) for free in axes]
    whole, state, steps = run(*given), given[sent:], []
    with suppress(Exception):  # it does not take a single step
        for step in range(time):
            xs = [_part(x, at, step) for x, at in zip(given[:sent], time_axes, strict=False)]
            steps.append(result := run(*xs, *state))
            state = result[len(result) - state_count :]
        found = []
        for parts, wanted in zip(zip(*steps, strict=True), whole, strict=True):
            axis = next((at for at, n in enumerate(wanted.shape) if n != parts[0].shape[at]), None)
            if not _close(parts[-1] if axis is None else torch.cat(parts, axis), wanted):
                return None
            found.append(axis)
        return TimeLoop(found[: len(found) - state_count])
    return None
