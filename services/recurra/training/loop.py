"""The training loop, which is the same for every task.

Every random draw is seeded from (seed, epoch, step), so a resumed run ends with exactly the weights
of an uninterrupted one.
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
from recurra.training.threads import ThreadGovernor

_CHECKPOINT_EVERY_S = 30.0
# Under autocast, cuDNN's recurrent layers may run in float16, where small gradients would vanish.
_CUDNN_LOSS_SCALE = 1024


def fit(
    trainable: Trainable, recipe: Recipe, group: Group, checkpoint: Path | None, watcher: Watcher
) -> None:
    """Train until the recipe's epochs or patience run out, and leave the network on the CPU.

    Training resumes from `checkpoint` if that file exists. Only the group's leader is given one.
    """
    network = trainable.network.to(group.device)
    state = RunState(network, make_optimizers(network, recipe), Position(), {})
    own_copy = checkpoint.read_bytes() if checkpoint and checkpoint.exists() else b""
    if saved := group.broadcast(own_copy):
        try:
            state.restore(saved)
        except ValueError as error:
            raise TrainingFailed(f"{checkpoint} is damaged; delete it to train afresh") from error
        watcher.say(f"resuming after {state.position.epoch} epochs, {state.position.step} steps")
    position, governor = state.position, ThreadGovernor()
    while position.epoch < recipe.epochs and position.epochs_since_gain < recipe.patience:
        watcher.epoch_started(position.epoch + 1, recipe.epochs)
        _train_epoch(trainable, recipe, group, state, checkpoint, watcher, governor)
        network.eval()
        with torch.no_grad():
            score = trainable.dev_score(group.device) if group.is_leader else 0.0
        score = float(group.broadcast(repr(float(score)).encode()))
        best = math.nan if position.best_score is None else position.best_score
        gain = trainable.dev_metric.improvement(best, score)
        position.epochs_since_gain = 0 if gain > 0 else position.epochs_since_gain + 1
        if gain >= 0:  # a tie goes to the later epoch
            position.best_score = score
            state.best_weights = {key: value.clone() for key, value in network.state_dict().items()}
        mean_loss = position.loss_sum / position.step
        position.epoch, position.step, position.loss_sum = position.epoch + 1, 0, 0.0
        if checkpoint:
            state.save(checkpoint)
        watcher.epoch_scored(trainable.dev_metric.name, score)
        watcher.measured(position.epoch / recipe.epochs, score=score)
        watcher.say(f"epoch {position.epoch}: loss {mean_loss:.4f}, dev {score:.4g}")
    governor.restore()
    if position.epoch < recipe.epochs:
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
    governor: ThreadGovernor,
) -> None:
    """Run the remaining steps of the current epoch, saving a checkpoint at intervals."""
    position, network, device = state.position, state.network.train(), group.device
    rng = np.random.default_rng([recipe.seed, position.epoch])
    batches = trainable.batches(rng)
    seeds = rng.integers(2**63, size=len(batches))
    mixed = recipe.mixed_precision and _has_bfloat16(device)
    saved_at = time.monotonic()
    while position.step < len(batches):
        governor.adjust()
        # A step that overflows in mixed precision is taken again in float32.
        for use_bfloat16 in [True, False] if mixed else [False]:
            torch.manual_seed(int(seeds[position.step]) + group.rank)
            loss = _backward(trainable, batches[position.step], group, use_bfloat16)
            _add_penalty_gradients(network, recipe)
            norm = torch.nn.utils.clip_grad_norm_(network.parameters(), recipe.clip_norm)
            if math.isfinite(loss + norm.item()):
                break
        else:
            raise Diverged(
                position.epoch + 1, checkpoint if checkpoint and checkpoint.exists() else None
            )
        if recipe.clip_value:
            torch.nn.utils.clip_grad_value_(network.parameters(), recipe.clip_value)
        rate = learning_rate(
            recipe, (position.epoch + (position.step + 0.5) / len(batches)) / recipe.epochs
        )
        for optimizer in state.optimizers:
            for settings in optimizer.param_groups:
                settings["lr"] = rate
            optimizer.step()
        position.step += 1
        position.loss_sum += loss
        if checkpoint and time.monotonic() - saved_at >= _CHECKPOINT_EVERY_S:
            state.save(checkpoint)
            saved_at = time.monotonic()
        done = (position.epoch + position.step / len(batches)) / recipe.epochs
        watcher.measured(done, loss=loss, gradient_norm=norm.item())
        watcher.advanced(done, position.loss_sum / position.step)


def _backward(trainable: Trainable, batch: Sequence[Any], group: Group, mixed: bool) -> float:
    """Leave the batch's gradients, summed over the group, in the network, and return its loss."""
    network, device = trainable.network, group.device
    network.zero_grad()
    loss = torch.zeros((), device=device)
    scale = _CUDNN_LOSS_SCALE if mixed and device.type == "cuda" else 1
    if len(shard := batch[group.rank :: group.size]):
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            loss = trainable.loss(shard, device) * (len(shard) / len(batch))
        torch.autograd.backward(loss * scale)
    loss = group.sum_gradients(network, loss)
    for parameter in network.parameters() if scale != 1 else ():
        if parameter.grad is not None:
            parameter.grad /= scale
    return loss.item()


@torch.no_grad()
def _add_penalty_gradients(network: torch.nn.Module, recipe: Recipe) -> None:
    """Add the gradient of l1 * sum(|w|) + l2 * sum(w ** 2), over all weights but the biases."""
    for weight in network.parameters() if recipe.l1_penalty or recipe.l2_penalty else ():
        if weight.ndim > 1 and weight.grad is not None:
            weight.grad += recipe.l1_penalty * weight.sign() + 2 * recipe.l2_penalty * weight


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())
