"""The training loop. It knows no task.

All chance is drawn from (seed, epoch, step), so a resumed run ends with the very weights of an
undisturbed one.
"""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recurra.api.jobs import Watcher
from recurra.core.errors import TrainingFailed
from recurra.recipes.base import Recipe
from recurra.trainables.base import Trainable
from recurra.training.checkpoint import Position, RunState
from recurra.training.errors import Diverged
from recurra.training.group import Group
from recurra.training.optimizers import learning_rate, make_optimizers

_CHECKPOINT_EVERY_S = 30.0
# Under autocast, cuDNN's recurrent layers may run in float16, where small gradients would vanish.
_CUDNN_SCALE = 1024


def fit(
    trainable: Trainable, recipe: Recipe, group: Group, checkpoint: Path | None, watcher: Watcher
) -> None:
    """Train, from `checkpoint` if it exists. Only the group's leader has one."""
    network = trainable.network.to(group.device)
    state = RunState(network, make_optimizers(network, recipe), Position(), {})
    if saved := group.from_leader(
        checkpoint.read_bytes() if checkpoint and checkpoint.exists() else b""
    ):
        try:
            state.restore(saved)
        except ValueError as error:
            raise TrainingFailed(f"{checkpoint} is damaged; delete it to train afresh") from error
        watcher.say(f"resuming after {state.position.epoch} epochs, {state.position.step} steps")
    at = state.position
    while at.epoch < recipe.epochs and at.epochs_since_gain < recipe.patience:
        _train_epoch(trainable, recipe, group, state, checkpoint, watcher)
        network.eval()
        with torch.no_grad():
            score = trainable.dev_score(group.device) if group.leads else 0.0
        score = float(group.from_leader(repr(float(score)).encode()))
        best = math.nan if at.best_score is None else at.best_score
        gain = trainable.dev_metric.improvement(best, score)
        at.epochs_since_gain = 0 if gain > 0 else at.epochs_since_gain + 1
        if gain >= 0:  # of equals, the longer trained
            at.best_score = score
            state.best_weights = {key: value.clone() for key, value in network.state_dict().items()}
        report = f"epoch {at.epoch + 1}: loss {at.loss_sum / at.step:.4f}, dev {score:.4g}"
        at.epoch, at.step, at.loss_sum = at.epoch + 1, 0, 0.0
        if checkpoint:
            state.save(checkpoint)
        watcher.measured(at.epoch / recipe.epochs, score=score)
        watcher.say(report)
    if at.epoch < recipe.epochs:
        watcher.say(f"stopping early: no gain in {recipe.patience} epochs")
    if recipe.keep_best and state.best_weights:  # there are none if no score was finite
        network.load_state_dict(state.best_weights)
    network.cpu().eval()


def _train_epoch(
    trainable: Trainable,
    recipe: Recipe,
    group: Group,
    state: RunState,
    checkpoint: Path | None,
    watcher: Watcher,
) -> None:
    at, network, device = state.position, state.network.train(), group.device
    rng = np.random.default_rng([recipe.seed, at.epoch])
    batches = trainable.batches(rng)
    seeds = rng.integers(2**63, size=len(batches))
    mixed = recipe.mixed_precision and _has_bfloat16(device)
    saved_at = time.monotonic()
    while at.step < len(batches):
        # A step that overflows in mixed precision is taken again in float.
        for narrow in [True, False] if mixed else [False]:
            torch.manual_seed(int(seeds[at.step]) + group.rank)
            loss = _gradients(trainable, batches[at.step], group, narrow)
            _penalise(network, recipe)
            norm = torch.nn.utils.clip_grad_norm_(network.parameters(), recipe.clip_norm)
            if math.isfinite(loss + norm.item()):
                break
        else:
            raise Diverged(at.epoch + 1, checkpoint if checkpoint and checkpoint.exists() else None)
        if recipe.clip_value:
            torch.nn.utils.clip_grad_value_(network.parameters(), recipe.clip_value)
        rate = learning_rate(recipe, (at.epoch + (at.step + 0.5) / len(batches)) / recipe.epochs)
        for optimizer in state.optimizers:
            for settings in optimizer.param_groups:
                settings["lr"] = rate
            optimizer.step()
        at.step += 1
        at.loss_sum += loss
        if checkpoint and time.monotonic() - saved_at >= _CHECKPOINT_EVERY_S:
            state.save(checkpoint)
            saved_at = time.monotonic()
        done = (at.epoch + at.step / len(batches)) / recipe.epochs
        watcher.measured(done, loss=loss, gradient_norm=norm.item())
        watcher.advanced(done, at.loss_sum / at.step)


def _gradients(trainable: Trainable, batch: Sequence[Any], group: Group, mixed: bool) -> float:
    """Leave the batch's gradients in the network, and return its loss."""
    network, device = trainable.network, group.device
    network.zero_grad()
    loss, scale = (
        torch.zeros((), device=device),
        _CUDNN_SCALE if mixed and device.type == "cuda" else 1,
    )
    if len(share := batch[group.rank :: group.size]):
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            loss = trainable.loss(share, device) * (len(share) / len(batch))
        torch.autograd.backward(loss * scale)
    loss = group.sum_gradients(network, loss)
    for parameter in network.parameters() if scale != 1 else ():
        if parameter.grad is not None:
            parameter.grad /= scale
    return loss.item()


@torch.no_grad()
def _penalise(network: torch.nn.Module, recipe: Recipe) -> None:
    """Add the gradient of l1 * sum(|w|) + l2 * sum(w ** 2), over all weights but the biases."""
    for weight in network.parameters() if recipe.l1_penalty or recipe.l2_penalty else ():
        if weight.ndim > 1 and weight.grad is not None:
            weight.grad += recipe.l1_penalty * weight.sign() + 2 * recipe.l2_penalty * weight


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())
