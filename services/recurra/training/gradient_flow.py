"""How far back in time a trained model's gradients reach."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra import tasks
from recurra.core.errors import BadInput
from recurra.nn.stack import RecurrentStack
from recurra.store.store import Store
from recurra.training.plan import WEIGHTS_FILE, Base, choose_recipe
from recurra.training.run import start_from

_BATCHES, _LONGEST = 40, 1000


def gradient_norms(
    store: Store, reference: str, source: str, encoding: str
) -> dict[str, list[float]]:
    """For each stack of layers: the mean norm of the gradient of its last output with respect to
    its input 0, 1, 2... steps before, on what it meets as it reads `source`."""
    name, version = store.resolve(reference)
    base = Base(f"{name}@{version}", store.read(name, version))
    if WEIGHTS_FILE not in base.bundle.files:
        raise BadInput(
            f"{base.reference} was imported or had keep_weights=false, so it has no gradients"
        )
    task = base.bundle.manifest.task
    recipe = choose_recipe(task, None, [f"encoding={encoding}"], base)
    if getattr(recipe, "method", "") == "rtrl":
        recipe = recipe.model_copy(update={"method": "truncated"})
    examples = tasks.get(task).read_examples(source, recipe, training=True)
    torch.manual_seed(recipe.seed)
    trainable = tasks.get(task).make_trainable(recipe, examples, examples, base.bundle.files)
    start_from(base, trainable)
    stacks = {
        n: m for n, m in trainable.network.eval().named_modules() if isinstance(m, RecurrentStack)
    }
    if not stacks:
        raise BadInput(f"{base.reference} has no recurrent layer")
    met: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for key, stack in stacks.items():
        for method in ("step", "each_layer"):
            setattr(stack, method, _noting(getattr(stack, method), met[key]))
    with torch.no_grad():
        for batch in trainable.batches(np.random.default_rng(0))[:_BATCHES]:
            trainable.loss(batch, torch.device("cpu"))
    return {key: _norms(stacks[key], met[key]) for key in stacks if met[key]}


def _noting(method: Callable[..., Any], met: list[tuple[Tensor, Tensor]]) -> Callable[..., Any]:
    """The inputs of a run that is made a step at a time are joined."""

    def noted(x: Tensor, second: Tensor, *rest: Any) -> Any:
        whole = second.ndim == 1  # it is the lengths, and not a state
        if not whole and len(x) == 1 and second.any() and met and met[-1][0].shape[1] == x.shape[1]:
            earlier, lengths = met.pop()
            met.append((torch.cat([earlier, x]), lengths + 1))
        else:
            met.append((x, second if whole else torch.full((x.shape[1],), len(x))))
        return method(x, second, *rest)

    return noted


def _norms(stack: RecurrentStack, met: list[tuple[Tensor, Tensor]]) -> list[float]:
    totals, counts = torch.zeros(2, _LONGEST, dtype=torch.float64)
    for x, lengths in met:
        x, lengths = x[:_LONGEST].double().requires_grad_(), lengths.long().clamp(max=_LONGEST)
        y = RecurrentStack.each_layer(stack.double(), x, lengths)[-1]
        last = y[lengths - 1, torch.arange(len(lengths))]
        (slopes,) = torch.autograd.grad(last, x, torch.randn_like(last) / last.shape[1] ** 0.5)
        distances = lengths - 1 - torch.arange(len(x))[:, None]
        real = distances >= 0
        totals.index_add_(0, distances[real], torch.linalg.vector_norm(slopes, dim=2)[real])
        counts += torch.bincount(distances[real], minlength=_LONGEST)
    return list(map(float, (totals / counts)[counts > 0]))
