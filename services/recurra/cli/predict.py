"""`recurra predict`."""

import sys
import threading
from collections.abc import Iterable, Iterator
from queue import Queue
from typing import Annotated, TypeVar

import typer

from recurra.cli import options

_T = TypeVar("_T")
_BATCH = 512


def command(
    name: options.Name,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Standard input if none, or -.")
    ] = None,
    as_json: options.Json = False,
    store: options.Models = options.DEFAULT_STORE,
    server: options.Server = None,
    device: options.Device = options.DeviceChoice.auto,
    float_only: options.Float = False,
) -> None:
    """Answer each line of text, in order. CoNLL-U comes back as CoNLL-U."""
    from recurra import tasks
    from recurra.cli.output import json_line, token_objects
    from recurra.tasks.recipe import check_recipe

    with options.predictor(store, server, device, float_only) as predictor:
        info = predictor.model(name)
        data = tasks.data_side(info.task)
        recipe = check_recipe(data.RECIPE, info.recipe)
        inputs = (item for file in files or ["-"] for item in data.read_inputs(file, recipe))
        for batch in _as_available(inputs):
            results = predictor.predict_many(info.reference, [item.data for item in batch])
            if as_json:
                lines = [json_line({"tokens": token_objects(r.tokens)}) + "\n" for r in results]
            else:
                lines = [item.render(result) for item, result in zip(batch, results, strict=True)]
            sys.stdout.write("".join(lines))
            sys.stdout.flush()


def _as_available(items: Iterable[_T]) -> Iterator[list[_T]]:
    """Batches of whatever has been read: large from a file, single from someone typing."""
    queue: Queue[_T | Exception] = Queue(2 * _BATCH)

    def read() -> None:
        try:
            for item in items:
                queue.put(item)
            queue.put(StopIteration())
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, daemon=True).start()
    batch: list[_T] = []
    while not isinstance(item := queue.get(), Exception):
        batch.append(item)
        if len(batch) == _BATCH or queue.empty():
            yield batch
            batch = []
    yield batch
    if not isinstance(item, StopIteration):
        raise item
