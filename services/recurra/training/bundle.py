"""From a trained network to a scored bundle, ready to publish."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import safetensors.torch

from recurra import tasks
from recurra.catalog import local
from recurra.catalog.catalog import load_model
from recurra.engine.engine import Engine
from recurra.export.from_torch import export_graph, round_to_half
from recurra.runtime.device import Device
from recurra.store.manifest import Bundle, Manifest, checksum
from recurra.tasks.recipe import Recipe
from recurra.tasks.trainable import Trainable
from recurra.training.checkpoint import detached
from recurra.training.loop import Watcher


def export_bundle(task: str, trainable: Trainable, recipe: Recipe) -> Bundle:
    """The network's verified graphs with the codec's files."""
    if recipe.half_weights:
        round_to_half(trainable.network)
    files = {f"{name}.onnx": export_graph(spec) for name, spec in trainable.graphs().items()}
    files |= trainable.codec_files()
    if recipe.keep_weights:
        weights = detached(trainable.network.state_dict())
        files["weights.safetensors"] = safetensors.torch.save(weights)
    manifest = Manifest(
        task=task,
        recipe=recipe.model_dump(exclude={"credit", "license"}),
        credit=recipe.credit,
        license=recipe.license,
        files={name: checksum(data) for name, data in files.items()},
    )
    return Bundle(manifest, files)


def score_bundle(bundle: Bundle, recipe: Recipe, dev: Sequence[Any], watcher: Watcher) -> Bundle:
    """Score the model as it will be served, and allow int8 only if its score holds."""
    data = tasks.data_side(bundle.manifest.task)

    def scored(int8: bool) -> Bundle:
        model = load_model("new", 0, bundle.with_manifest(int8=int8), Device(), local.LIMITS)
        scores = data.evaluate(dev, partial(local.predict_all, Engine(local.LIMITS), model))
        return bundle.with_manifest(int8=int8, scores=scores)

    full = scored(False)
    if not recipe.int8:
        return full
    small = scored(True)
    before, after = (form.manifest.scores[data.METRIC] for form in (full, small))
    holds = before - after <= recipe.int8_max_loss
    verdict = "int8" if holds else "float"
    watcher.say(f"dev {data.METRIC}: {before:.2f} in float, {after:.2f} in int8; serving {verdict}")
    return small if holds else full
