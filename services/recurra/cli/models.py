"""`recurra models`: lists the versions in a model store, and changes which are live."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from recurra.cli import options
from recurra.core.errors import BadInput

if TYPE_CHECKING:
    from recurra.store.store import Store

Version = Annotated[str, typer.Argument(metavar="NAME@VERSION", help="One version of a model.")]
Root = Annotated[
    str | None,
    options.option("DIR|URL", "The model store, as for `recurra models`.", "--models"),
]

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def command(
    context: typer.Context,
    as_json: options.Json = False,
    store: options.Models = options.DEFAULT_STORE,
    server: options.Server = None,
) -> None:
    """List every version with its dev scores, or with --server the versions being served."""
    context.obj = store
    if context.invoked_subcommand:
        if server:
            raise BadInput("versions are changed in the store, which servers follow; use --models")
        return
    from recurra.kinds.objects import json_line

    if server is None:
        from recurra.store.listing import list_versions
        from recurra.tasks.describe import with_kinds

        stored = list_versions(_store(context, None))
        models = [(with_kinds(info) if as_json else info, live) for info, live in stored]
    else:
        from recurra.client import Client

        with Client(server) as client:
            models = [(info, True) for info in client.models()]
    width = max((len(info.reference) for info, _ in models), default=0)
    for info, live in models:
        if as_json:
            print(json_line(asdict(info) | {"live": live}))
            continue
        scores = ", ".join(f"{k} {round(v, 2):.10g}" for k, v in sorted(info.scores.items()))
        parts = [
            info.task,
            scores and f"dev: {scores}",
            info.precision,
            "live" * live,
            info.problem,
        ]
        label = info.reference if info.version else info.name
        print(label.ljust(width), *filter(None, parts), sep="  ")


@app.command()
def promote(context: typer.Context, reference: Version, store: Root = None) -> None:
    """Make a version the live one, which its bare name stands for."""
    opened = _store(context, store)
    opened.promote(*_pinned(opened, reference))
    print(reference)


@app.command()
def rollback(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The model.")],
    store: Root = None,
) -> None:
    """Go back to the version that was live before this one."""
    print(f"{name}@{_store(context, store).roll_back(name)}")


@app.command()
def remove(context: typer.Context, reference: Version, store: Root = None) -> None:
    """Delete a version. Streams that are on it go on, but can no longer resume."""
    opened = _store(context, store)
    opened.remove(*_pinned(opened, reference))


@app.command()
def copy(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="DIR|URL", help="The store to copy from.")],
    store: Root = None,
) -> None:
    """Copy the live versions of another store's models, except names that are live here."""
    theirs, ours = _store(context, source), _store(context, store)
    if not theirs.names():
        raise BadInput(f"{source} has no models")
    for name in theirs.names():
        if ours.live(name) is None and theirs.live(name):
            bundle = theirs.read(*theirs.resolve(name))
            print(f"{name}@{ours.publish(name, bundle, key=bundle.digest.hex())}")


def _store(context: typer.Context, root: str | None) -> "Store":
    """Open the store at `root`, or else the one that was named before the subcommand."""
    from recurra.store.store import Store

    return Store(root or context.obj)


def _pinned(store: "Store", reference: str) -> tuple[str, int]:
    """Resolve NAME@VERSION, refusing a bare name."""
    if "@" not in reference:
        raise BadInput(f"name a version, such as {reference}@1; `recurra models` lists them")
    return store.resolve(reference)
