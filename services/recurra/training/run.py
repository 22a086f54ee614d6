"""One training run: read, train, export, verify, score, publish."""

import fcntl
import hashlib
import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from recurra import tasks
from recurra.core.errors import BadInput, SetupError, TrainingFailed
from recurra.core.results import ModelInfo
from recurra.runtime.device import usable_cpus
from recurra.store.folder import Store, check_name
from recurra.store.listing import describe
from recurra.tasks.recipe import Recipe
from recurra.training.bundle import export_bundle, score_bundle
from recurra.training.loop import Watcher, fit

_MOST_HELD_OUT = 5000


def train(
    task: str,
    name: str,
    recipe: Recipe,
    train_source: str,
    dev_source: str | None,
    *,
    store: Store,
    watcher: Watcher,
    device: str = "auto",
    promote: bool = True,
) -> ModelInfo:
    """Train and publish the next version of `name`. The same call resumes an interrupted run."""
    check_name(name)
    target = _torch_device(device)
    data = tasks.data_side(task)
    examples = data.read_examples(train_source, recipe, training=True)
    if dev_source is None:
        examples, dev = _hold_out(examples, recipe)
    else:
        dev = data.read_examples(dev_source, recipe)
    watcher.say(f"training on {len(examples):,} examples, with {len(dev):,} for dev, on {target}")

    with _run_folder(store, name, [task, recipe.model_dump(), examples, dev]) as folder:
        torch.manual_seed(recipe.seed)
        trainable = tasks.training_side(task).prepare(recipe, examples, dev)
        watcher.say(trainable.summary)
        fit(trainable, recipe, target, folder / "checkpoint.safetensors", watcher)
        watcher.say("exporting to ONNX and verifying")
        bundle = score_bundle(export_bundle(task, trainable, recipe), recipe, dev, watcher)
        version = store.publish(name, bundle, promote=promote)
        shutil.rmtree(folder)
    return describe(name, version, bundle.manifest)


def _torch_device(wanted: str) -> torch.device:
    torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))
    if wanted == "cuda" and not torch.cuda.is_available():
        raise SetupError("CUDA was asked for, but PyTorch finds no usable CUDA device")
    return torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")


def _hold_out(examples: Sequence[Any], recipe: Recipe) -> tuple[Sequence[Any], Sequence[Any]]:
    if len(examples) < 2:
        raise BadInput("the training file holds one example, so none can be held out; give --dev")
    shuffled = random.Random(recipe.seed).sample(examples, len(examples))
    count = max(1, min(int(len(examples) * recipe.dev_fraction), _MOST_HELD_OUT))
    return shuffled[count:], shuffled[:count]


@contextmanager
def _run_folder(store: Store, name: str, identity: Sequence[object]) -> Iterator[Path]:
    """Where this run keeps its checkpoint. Other data or another recipe is another run."""
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    folder = store.root / ".runs" / f"{name}-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TrainingFailed(f"another process is already doing this run of {name}") from None
        yield folder
