"""`recurra train`."""

from typing import Annotated

import typer

from recurra.cli import options


def command(
    task: Annotated[str, typer.Argument(metavar="TASK", help="What to learn, such as `tag`.")],
    train: Annotated[str, typer.Option(metavar="FILE", help="The training file.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The name to publish under.")],
    dev: Annotated[
        str | None, typer.Option(metavar="FILE", help="Held out of --train if not given.")
    ] = None,
    recipe: Annotated[
        str, typer.Option(metavar="NAME|FILE", help="A shipped recipe or a YAML file.")
    ] = "default",
    overrides: options.Overrides = None,
    promote: Annotated[bool, typer.Option(help="Make the new version the live one.")] = True,
    store: options.Models = options.DEFAULT_STORE,
    device: options.Device = options.DeviceChoice.auto,
) -> None:
    """Train a model, export it to ONNX and publish it. Run it again to resume."""
    from recurra import tasks
    from recurra.cli.progress import ProgressBar
    from recurra.store.folder import Store
    from recurra.tasks.recipe import read_recipe

    settings = read_recipe(tasks.data_side(task).RECIPE, task, recipe, overrides or ())

    from recurra.training import run

    with ProgressBar(name) as bar:
        try:
            info = run.train(
                task, name, settings, train, dev,
                store=Store(store), watcher=bar, device=device, promote=promote,
            )  # fmt: skip
        except KeyboardInterrupt:
            bar.say("interrupted; the same command resumes from the last checkpoint")
            raise
    print(info.reference)
