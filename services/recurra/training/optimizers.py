"""The recipe's optimisers and learning-rate schedule."""

import torch

from recurra.nn.layers import Hidden
from recurra.recipes.base import Recipe


def make_optimizers(network: torch.nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Return AdamW, with Muon for the hidden matrices if the recipe asks. Biases do not decay."""
    inner = [
        parameter
        for module in network.modules()
        if isinstance(module, torch.nn.RNNBase | Hidden) and recipe.optimizer == "muon"
        for parameter in module.parameters()
        if parameter.ndim == 2
    ]
    rest = [p for p in network.parameters() if not any(p is taken for taken in inner)]
    groups = [
        {"params": [p for p in rest if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in rest if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    ]
    if inner:
        optimizers.append(
            torch.optim.Muon(
                inner, weight_decay=recipe.weight_decay, adjust_lr_fn="match_rms_adamw"
            )
        )
    return optimizers


def learning_rate(recipe: Recipe, done: float) -> float:
    """Return the rate at fraction `done` of the run: linear warm-up, then linear decay to zero."""
    if done < recipe.warmup_fraction:
        return recipe.learning_rate * done / recipe.warmup_fraction
    return recipe.learning_rate * (1 - done) / (1 - recipe.warmup_fraction)
