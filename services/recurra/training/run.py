"""One training run: read, train, export, verify, score, publish."""

import fcntl
import hashlib
import os
import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch

from recurra import tasks
from recurra.api.jobs import Watcher
from recurra.api.model_info import ModelInfo
from recurra.core.errors import BadInput, SetupError, TrainingFailed
from recurra.recipes.base import Recipe
from recurra.runtime.device import resolve_device, usable_cpus
from recurra.store.backends import Folder
from recurra.store.listing import describe
from recurra.store.store import Store, check_name
from recurra.tasks.base import ExampleT, Task
from recurra.trainables.base import Trainable
from recurra.training.bundle import export_bundle, score_bundle
from recurra.training.errors import PublishingFailed
from recurra.training.group import Group, join_group
from recurra.training.loop import fit
from recurra.training.plan import CHECKPOINT_FILE, WEIGHTS_FILE, Base
from recurra.training.unpublished import Unpublished

_MAX_HELD_OUT = 5000
_RUNS_OUTSIDE_STORE = Path(".recurra/runs")


def train(
    task_name: str,
    name: str,
    recipe: Recipe,
    train_source: str,
    dev_source: str | None,
    *,
    store: Store,
    watcher: Watcher,
    device: str = "auto",
    promote: bool = True,
    base: Base | None = None,
    runs: Path | None = None,
    key: str = "",
    before_publishing: Callable[[], object] = tuple,
) -> ModelInfo | None:
    """Train and publish the next version of `name`, and return its description.

    The same call resumes an interrupted run from its checkpoint under `runs`, or publishes the
    model of a run whose publishing failed. A caller that gives `runs` must delete it afterwards.
    `key` makes publishing idempotent. Under `torchrun`, every process but the leader returns None.
    """
    check_name(name)
    task = tasks.get(task_name)
    target, reason = _torch_device(device)
    with join_group(target) as group:
        if group.is_leader:
            store.check_writable(name)
        else:
            watcher = Watcher()
        recipe = recipe if base else recipe.resolved()
        examples, dev = _read_datasets(task, recipe, train_source, dev_source)
        if not base:
            recipe, examples, dev = task.fit_preprocessing(recipe, examples, dev)
        where = f"{group.size} processes" if group.size > 1 else f"{group.device}{reason}"
        watcher.say(
            f"training on {len(examples):,} examples, with {len(dev):,} for dev, on {where}"
        )
        torch.manual_seed(recipe.seed)
        trainable = task.make_trainable(recipe, examples, dev, base and base.bundle.files)
        watcher.say(trainable.summary)
        if base:
            load_base_weights(base, trainable)
        started_from = base.reference if base else ""
        # The digest names the run's folder, so it finds the checkpoint. That makes the `repr` of a
        # task's examples, class and field names included, part of the stored format.
        identity = _digest([task_name, recipe.model_dump(), examples, dev, started_from])
        _check_processes_agree(group, _digest([identity, trainable.codec_files()]))
        run_name = f"{name}-{identity}"
        unpublished = Unpublished(runs or _RUNS_OUTSIDE_STORE / run_name)
        bundle = unpublished.read() if group.is_leader else None
        is_trained = group.broadcast(b"trained" if bundle else b"")
        if not group.is_leader:
            if not is_trained:
                fit(trainable, recipe, group, None, watcher)
            return None
        with _locked_run_folder((runs or _default_runs_folder(store)) / run_name) as folder:
            if bundle:
                watcher.say(f"publishing the model that was kept in {unpublished.folder}")
            else:
                fit(trainable, recipe, group, folder / CHECKPOINT_FILE, watcher)
                watcher.say("exporting to ONNX and verifying")
                bundle = export_bundle(task_name, trainable, recipe).with_manifest(
                    base=started_from
                )
                bundle = score_bundle(bundle, recipe, dev, watcher)
            before_publishing()
            try:
                version = unpublished.publish_or_keep(store, name, bundle, promote=promote, key=key)
            except PublishingFailed as error:
                if runs is None:
                    raise PublishingFailed(
                        f"{error}{_how_to_retry(unpublished, folder)}"
                    ) from error
                raise
            if runs is None:
                for finished in (unpublished.folder, folder):
                    shutil.rmtree(finished, ignore_errors=True)
    return describe(name, version, bundle.manifest)


def _how_to_retry(unpublished: Unpublished, run_folder: Path) -> str:
    """Return the sentence that tells a local user how to finish a run that was not published."""
    if unpublished.read():
        return (
            f". It is kept in {unpublished.folder}; the same command publishes it with no more "
            "training, to this store or to another that --models names"
        )
    if os.path.exists(run_folder / CHECKPOINT_FILE):  # noqa: PTH110, as Path.exists may raise
        return f". Its checkpoint is in {run_folder}; the same command goes on from there"
    return ""


def _torch_device(wanted: str) -> tuple[torch.device, str]:
    """Return the device to train on, and a note on why if `auto` fell back to the CPU."""
    torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))
    has_cuda = torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
    device = resolve_device(wanted, "" if has_cuda else "this PyTorch has no CUDA")
    if device.kind == "cuda" and not torch.cuda.is_available():
        raise SetupError("there is a GPU, but PyTorch cannot use its driver; or pass --device cpu")
    fell_back = device.kind == "cpu" and device.reason
    return torch.device(device.name), f" ({device.reason})" if fell_back else ""


def _read_datasets(
    task: Task[Recipe, ExampleT], recipe: Recipe, train_source: str, dev_source: str | None
) -> tuple[Sequence[ExampleT], Sequence[ExampleT]]:
    """Read the training and dev sets. With no dev set, hold out a random part of the examples."""
    examples = task.read_examples(train_source, recipe, training=True)
    dev = None if dev_source is None else task.read_examples(dev_source, recipe)
    examples, dev = task.hold_out(examples, dev, recipe)
    if dev is not None:
        return examples, dev
    if len(examples) < 2:
        raise BadInput("the training file holds one example, so none can be held out; give --dev")
    shuffled = random.Random(recipe.seed).sample(examples, len(examples))
    count = max(1, min(int(len(examples) * recipe.dev_fraction), _MAX_HELD_OUT))
    return shuffled[count:], shuffled[:count]


def load_base_weights(base: Base, trainable: Trainable) -> None:
    """Copy a base model's weights into the network.

    Every parameter that is served must come from the base. An auxiliary training head may be new.
    """
    weights = safetensors.torch.load(base.bundle.files[WEIGHTS_FILE])
    served = {id(p) for spec in trainable.graphs().values() for p in spec.module.parameters()}
    with torch.no_grad():
        for key, parameter in trainable.network.named_parameters():
            if key in weights and weights[key].shape == parameter.shape:
                parameter.copy_(weights[key])
            elif id(parameter) in served:
                raise BadInput(
                    f"the recipe gives the network another shape than {base.reference}'s"
                )


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _check_processes_agree(group: Group, digest: str) -> None:
    """Raise unless this process has the same data and recipe as the leader."""
    if group.broadcast(digest.encode()) != digest.encode():
        raise BadInput(f"process {group.rank} has other data or another recipe than the first")


def _default_runs_folder(store: Store) -> Path:
    """Return where checkpoints go: inside the store if it is a local folder."""
    return (
        store.backend.root / ".runs" if isinstance(store.backend, Folder) else _RUNS_OUTSIDE_STORE
    )


@contextmanager
def _locked_run_folder(folder: Path) -> Iterator[Path]:
    """Create the folder of this run's checkpoint, and lock out other processes meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TrainingFailed("another process is already doing this very run") from None
        for temporary in folder.glob(".draft-*"):  # a half-written checkpoint, left by a crash
            temporary.unlink()
        yield folder
