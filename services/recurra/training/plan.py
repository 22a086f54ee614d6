"""Resolving what a run starts from: its recipe, and any base model that it fine-tunes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from recurra import tasks
from recurra.core.errors import BadInput
from recurra.recipes.base import Recipe, check_recipe, shipped_values
from recurra.store.manifest import Bundle
from recurra.store.store import Store

WEIGHTS_FILE = "weights.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
_FINE_TUNING_RATE = 0.25  # times the learning rate that trained the base from scratch
_IMPORTED = "it was imported; train it with the tools that made it, and import it again"


class Base(NamedTuple):
    """The stored model that a run fine-tunes. Its `reference` is NAME@VERSION."""

    reference: str
    bundle: Bundle


def find_base(store: Store, task: str, reference: str) -> Base:
    """Read a model from the store, and check that `task` can fine-tune it."""
    name, version = store.resolve(reference)
    base = Base(f"{name}@{version}", store.read(name, version))
    if base.bundle.manifest.task != task:
        raise BadInput(f"{base.reference} is a {base.bundle.manifest.task} model, not a {task} one")
    if WEIGHTS_FILE not in base.bundle.files:
        trained_here = "keep_weights" in base.bundle.manifest.recipe
        why = "its recipe had keep_weights=false" if trained_here else _IMPORTED
        raise BadInput(f"{base.reference} cannot be fine-tuned: {why}")
    return base


def choose_recipe(
    task: str, values: Mapping[str, Any] | None, overrides: Sequence[str], base: Base | None
) -> Recipe:
    """Build and validate a run's recipe.

    `overrides` (KEY=VALUE) win over `values`, which win over the base model's recipe. With neither
    `values` nor a base, the task's default recipe is used.
    """
    if base is not None:
        manifest = base.bundle.manifest
        inherited = dict(manifest.recipe, credit=manifest.credit, license=manifest.license)
        if not manifest.base:
            inherited["learning_rate"] = manifest.recipe["learning_rate"] * _FINE_TUNING_RATE
        values = {**inherited, **(values or {})}
    elif values is None:
        values = shipped_values(task, "default")
    recipe: Recipe = check_recipe(tasks.get(task).recipe_class, values, overrides)
    for key, source in recipe.files.items():
        if base and source != base.bundle.manifest.recipe.get(key):
            raise BadInput(f"fine-tuning starts from the model's own weights, so it takes no {key}")
    return recipe
