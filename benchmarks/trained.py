"""Models that the benchmarks train, once, into the work folder."""

from functools import partial

import torch

from recurra import tasks
from recurra.api.jobs import Watcher
from recurra.catalog.local import Local
from recurra.recipes.base import check_recipe, shipped_values
from recurra.store.store import Store
from recurra.training import run


def trained(options, task, name, overrides, train, dev=None, recipe="default"):
    """Train the model if it is missing, and return the store that holds its task's models."""
    store = Store(options.work / f"{task}-models")
    if not store.versions(name):
        torch.set_num_threads(1)
        recipe = check_recipe(tasks.get(task).recipe_class, shipped_values(task, recipe), overrides)
        run.train(task, name, recipe, str(train), dev and str(dev), store=store, watcher=Watcher())
    return store


def scores(store, name, file, *overrides):
    """Evaluate a stored model on a file, with these overrides of its recipe."""
    local = Local(store.root, device="cpu")
    info = local.model(name)
    data = tasks.get(info.task)
    examples = data.read_examples(
        str(file), check_recipe(data.recipe_class, info.recipe, overrides)
    )
    return data.evaluate(examples, partial(local.predict_many, name))
