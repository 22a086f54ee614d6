"""Measuring gradient flow: how a trained model's gradients vanish or explode back in time."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra import tasks
from recurra.core.errors import BadInput
from recurra.nn.stack import RecurrentStack
from recurra.store.store import Store
from recurra.training.plan import WEIGHTS_FILE, Base, choose_recipe
from recurra.training.run import load_base_weights

_MAX_BATCHES, _MAX_DISTANCE = 40, 1000


class _StackInput(NamedTuple):
    x: Tensor  # [time, batch, features]
    lengths: Tensor


def gradient_norms(
    store: Store, reference: str, source: str, encoding: str
) -> dict[str, list[float]]:
    """Return each recurrent stack's mean gradient norm at 0, 1, 2... steps back in time.

    The gradient is that of the stack's last output with respect to its earlier inputs, measured on
    the inputs that the stack receives while the model reads `source`.
    """
    name, version = store.resolve(reference)
    base = Base(f"{name}@{version}", store.read(name, version))
    if WEIGHTS_FILE not in base.bundle.files:
        raise BadInput(
            f"{base.reference} was imported or had keep_weights=false, so it has no gradients"
        )
    task = tasks.get(base.bundle.manifest.task)
    recipe = choose_recipe(base.bundle.manifest.task, None, [f"encoding={encoding}"], base)
    if recipe.model_dump().get("method") == "rtrl":  # which bypasses the stack's own methods
        recipe = recipe.model_copy(update={"method": "truncated"})
    examples = task.read_examples(source, recipe, training=True)
    torch.manual_seed(recipe.seed)
    trainable = task.make_trainable(recipe, examples, examples, base.bundle.files)
    load_base_weights(base, trainable)
    stacks = {
        n: m for n, m in trainable.network.eval().named_modules() if isinstance(m, RecurrentStack)
    }
    if not stacks:
        raise BadInput(f"{base.reference} has no recurrent layer")
    recorded: dict[str, list[_StackInput]] = defaultdict(list)
    for key, stack in stacks.items():
        for method in ("step", "each_layer"):
            setattr(stack, method, _recording_inputs(getattr(stack, method), recorded[key]))
    with torch.no_grad():
        for batch in trainable.batches(np.random.default_rng(0))[:_MAX_BATCHES]:
            trainable.loss(batch, torch.device("cpu"))
    return {key: _norms_by_distance(stacks[key], recorded[key]) for key in stacks if recorded[key]}


def _recording_inputs(
    method: Callable[..., Any], recorded: list[_StackInput]
) -> Callable[..., Any]:
    """Wrap a stack's method so that its inputs are appended to `recorded`."""

    def record(x: Tensor, lengths_or_state: Tensor, *rest: Any) -> Any:
        whole = lengths_or_state.ndim == 1  # `each_layer` takes lengths, and `step` a state
        # A single step from a state that is not zero continues the last recorded sequence.
        continues = not whole and len(x) == 1 and lengths_or_state.any()
        if continues and recorded and recorded[-1].x.shape[1] == x.shape[1]:
            earlier, lengths = recorded.pop()
            recorded.append(_StackInput(torch.cat([earlier, x]), lengths + 1))
        else:
            recorded.append(
                _StackInput(x, lengths_or_state if whole else torch.full((x.shape[1],), len(x)))
            )
        return method(x, lengths_or_state, *rest)

    return record


def _norms_by_distance(stack: RecurrentStack, recorded: list[_StackInput]) -> list[float]:
    """Backpropagate a random projection of each last output, and average the norms by distance."""
    totals, counts = torch.zeros(2, _MAX_DISTANCE, dtype=torch.float64)
    for x, lengths in recorded:
        x, lengths = (
            x[:_MAX_DISTANCE].double().requires_grad_(),
            lengths.long().clamp(max=_MAX_DISTANCE),
        )
        y = RecurrentStack.each_layer(stack.double(), x, lengths)[-1]
        last = y[lengths - 1, torch.arange(len(lengths))]
        (gradients,) = torch.autograd.grad(last, x, torch.randn_like(last) / last.shape[1] ** 0.5)
        distances = lengths - 1 - torch.arange(len(x))[:, None]
        real = distances >= 0
        totals.index_add_(0, distances[real], torch.linalg.vector_norm(gradients, dim=2)[real])
        counts += torch.bincount(distances[real], minlength=_MAX_DISTANCE)
    return list(map(float, (totals / counts)[counts > 0]))
