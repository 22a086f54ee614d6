"""The adding problem: give the sum of the two marked numbers of a sequence, at its end.

One mark is in each half. Always answering 1 has a squared error of 0.167.
"""

import torch
from torch import nn

from recurra.io.plots import panels
from recurra.nn.stack import RecurrentStack
from recurra.recipes.base import Recipe
from recurra.training.optimizers import make_optimizers

LENGTHS, CELLS = (10, 25, 50, 100, 200), ("rnn", "gru", "lstm")
_STEPS, _BATCH, _HIDDEN, _SOLVED = 5000, 32, 32, 0.005


def _problems(length, count):
    """Return `count` random sequences, [time, batch, (value, mark)], and their marked sums."""
    x, rows = torch.zeros(length, count, 2), torch.arange(count)
    x[..., 0] = torch.rand(length, count)
    for first in (0, length // 2):
        x[first + torch.randint(length // 2, (count,)), rows, 1] = 1
    return x, x.prod(2).sum(0)


def _error(cell, length):
    """Train the cell until it solves the problem or for `_STEPS` steps, and return its test
    error."""
    torch.manual_seed(0)
    stack, head = RecurrentStack(cell, 2, _HIDDEN, 1, forget_bias=5), nn.Linear(_HIDDEN, 1)
    network = nn.ModuleList([stack, head])
    (optimizer,) = make_optimizers(network, Recipe(optimizer="adamw", weight_decay=0))
    for group in optimizer.param_groups:
        group["lr"] = 0.005

    def loss(count):
        x, sums = _problems(length, count)
        y, _ = stack.step(x, torch.zeros(count, stack.state_size))
        return (head(y[-1])[:, 0] - sums).square().mean()

    recent = 1.0
    for _ in range(_STEPS):
        optimizer.zero_grad()
        (error := loss(_BATCH)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        if (recent := 0.95 * recent + 0.05 * error.item()) < _SOLVED:
            break
    return loss(2000).item()


def run(options):
    """Tabulate and plot each cell's squared error by sequence length."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    errors = {cell: {str(length): _error(cell, length) for length in LENGTHS} for cell in CELLS}
    with panels(options.work / "adding.png") as (axes,):
        for cell, row in errors.items():
            axes.loglog(LENGTHS, row.values(), "o-", label=cell)
        axes.axhline(1 / 6, color="grey", linestyle="--", label="always 1")
        axes.set_xticks(LENGTHS, map(str, LENGTHS))
        axes.set(title="The adding problem", xlabel="length", ylabel="squared error")
        axes.legend()
    return {"Adding, squared error by length": errors}
