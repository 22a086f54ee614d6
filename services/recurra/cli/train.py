"""`recurra train`: train a model in this process, or submit the job to a trainer."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from recurra.cli import options
from recurra.core.errors import BadInput

if TYPE_CHECKING:
    from recurra.api.jobs import JobSpec
    from recurra.client.trainer import Trainer

_ON_THE_TRAINER = "data:"  # the prefix of a path within the trainer's data folder
_READER_SETTING = re.compile(r"\s*(\w+_columns?|\w+_folder|encoding)\s*=")


def command(
    task: Annotated[str, typer.Argument(metavar="TASK", help="What to learn, such as `tag`.")],
    train: Annotated[str, typer.Option(metavar="FILE", help="The training file.")],
    name: options.PublishAs,
    dev: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The validation file. Held out of --train if not given."),
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="A shipped recipe or a YAML file.")
    ] = None,
    overrides: options.Overrides = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The encoding of --train and --dev, such as latin-1."),
    ] = None,
    base: Annotated[
        str | None, typer.Option("--from", metavar="NAME", help="Fine-tune this model.")
    ] = None,
    promote: options.Promote = True,
    store: options.Models = options.DEFAULT_STORE,
    server: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Train on this trainer. Files are uploaded, except those named data:PATH.",
        ),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="With --server, print the job's number and return.")
    ] = False,
    device: options.Device = "auto",
) -> None:
    """Train a model, export it to ONNX and publish it. Run it again to resume."""
    from recurra import tasks
    from recurra.api.jobs import JobSpec
    from recurra.store.store import check_name

    if not tasks.get(task).can_train:
        raise BadInput("a model made elsewhere is not trained here; use recurra import")
    spec = JobSpec(
        task,
        check_name(name),
        train,
        dev or "",
        "",
        recipe or "",
        [*(overrides or []), *([f"encoding={encoding}"] if encoding else [])],
        base or "",
        not promote,
    )
    if server is None:
        if detach:
            raise BadInput("--detach needs --server")
        _train_locally(spec, store, device)
        return
    if device != "auto":
        raise BadInput("with --server, the trainer chooses --device")
    from recurra.cli.jobs import follow
    from recurra.client.trainer import Trainer

    with Trainer(server) as trainer:
        job = trainer.submit(_upload_files(spec, trainer))
        if detach:
            print(job.id)
        else:
            follow(trainer, job.id)


def _train_locally(spec: "JobSpec", root: str, device: str) -> None:
    """Train in this process with a progress bar, and print the published NAME@VERSION."""
    from recurra.cli.progress import ProgressBar
    from recurra.recipes.base import read_values
    from recurra.store.store import Store
    from recurra.training.plan import choose_recipe, find_base

    store = Store(root)
    base = find_base(store, spec.task, spec.base) if spec.base else None
    values = read_values(spec.task, spec.recipe) if spec.recipe else None
    recipe = choose_recipe(spec.task, values, spec.overrides, base)

    from recurra.training import run

    with ProgressBar(spec.name) as bar:
        try:
            info = run.train(
                spec.task, spec.name, recipe, spec.train, spec.dev or None,
                store=store, watcher=bar, device=device, promote=not spec.no_promote, base=base,
            )  # fmt: skip
        except KeyboardInterrupt:
            bar.say("interrupted; the same command resumes from the last checkpoint")
            raise
    if info:
        print(info.reference)


def _upload_files(spec: "JobSpec", trainer: "Trainer") -> "JobSpec":
    """Upload the job's files, and return the job with the paths that the trainer reads.

    A local recipe file is sent as overrides.
    """
    from recurra import tasks
    from recurra.recipes.base import check_recipe, read_values
    from recurra.tasks.base import Pack

    values = read_values(spec.task, spec.recipe) if spec.recipe else {}
    overrides = [*(f"{key}={value}" for key, value in values.items()), *spec.overrides]
    spec, task = spec._replace(recipe="", overrides=overrides), tasks.get(spec.task)
    # Only the trainer knows a base's recipe. What matters here is how the files are read.
    reading = [one for one in overrides if not spec.base or _READER_SETTING.match(one)]
    recipe = check_recipe(task.recipe_class, {}, reading)
    sources = {"train": spec.train} | ({"dev": spec.dev} if spec.dev else {}) | recipe.files
    on_trainer = [source.startswith(_ON_THE_TRAINER) for source in sources.values()]
    if all(on_trainer):
        names = {key: source.removeprefix(_ON_THE_TRAINER) for key, source in sources.items()}
    elif any(on_trainer):
        raise BadInput("a job's files must all be on the trainer, or all be uploaded")
    else:
        packs = {
            key: Pack.of([source], key) if key in recipe.files else task.pack(source, recipe, key)
            for key, source in sources.items()
        }
        names = {key: pack.source for key, pack in packs.items()}
        overrides += packs["train"].overrides
        if not spec.base:
            packs["start"] = task.pack_pretrained(recipe)
            overrides += packs["start"].overrides
        spec = spec._replace(upload=trainer.upload(f for p in packs.values() for f in p.files))
    overrides += [f"{key}={names[key]}" for key in recipe.files]
    return spec._replace(train=names["train"], dev=names.get("dev", ""), overrides=overrides)
