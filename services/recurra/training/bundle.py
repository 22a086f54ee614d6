"""Turning a trained network into a scored bundle of files, ready to publish."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import safetensors.torch

from recurra import tasks
from recurra.api.jobs import Watcher
from recurra.catalog import local
from recurra.catalog.loading import load_model
from recurra.engine.engine import Engine
from recurra.engine.streams import Model
from recurra.export.from_torch import export_graph, round_to_half
from recurra.recipes.base import Recipe
from recurra.runtime.device import Device
from recurra.store.manifest import Bundle, Manifest, checksum
from recurra.trainables.base import Trainable
from recurra.training.checkpoint import cpu_copies
from recurra.training.plan import WEIGHTS_FILE


def export_bundle(task: str, trainable: Trainable, recipe: Recipe) -> Bundle:
    """Export and verify the network's graphs, and bundle them with its codec's files."""
    if recipe.half_weights:
        round_to_half(trainable.network)
    files = {f"{name}.onnx": export_graph(spec) for name, spec in trainable.graphs().items()}
    files |= trainable.codec_files()
    if recipe.keep_weights:
        weights = cpu_copies(trainable.network.state_dict())
        files[WEIGHTS_FILE] = safetensors.torch.save(weights)
    manifest = Manifest(
        task=task,
        recipe=recipe.stored(),
        credit=recipe.credit,
        license=recipe.license,
        files={name: checksum(data) for name, data in files.items()},
    )
    return Bundle(manifest, files)


def score_bundle(bundle: Bundle, recipe: Recipe, dev: Sequence[Any], watcher: Watcher) -> Bundle:
    """Score the model as it will be served, and allow int8 only if its score allow_int8."""
    task = tasks.get(bundle.manifest.task)

    def load(int8: bool) -> Model:
        return load_model("new", 0, bundle.with_manifest(int8=int8), Device(), local.LIMITS)

    def score(model: Model) -> dict[str, float]:
        scores = task.evaluate(dev, partial(local.predict_all, Engine(local.LIMITS), model))
        return {name: value for name, value in scores.items() if not isinstance(value, str)}

    scores = score(load(False))
    metric = task.main_metric(scores)
    report = f"dev {metric.name}: {scores[metric.name]:.4g} in float"
    allow_int8 = False
    if recipe.int8 and (int8_model := load(True)).info.precision == "int8":
        int8_scores = score(int8_model)
        report += f", {int8_scores[metric.name]:.4g} in int8"
        gain = metric.improvement(scores[metric.name], int8_scores[metric.name])
        allow_int8 = gain >= -recipe.int8_max_loss
        scores = int8_scores if allow_int8 else scores
    watcher.say(f"{report}; serving {'int8' if allow_int8 else 'float'}")
    return bundle.with_manifest(int8=allow_int8, scores=scores)
