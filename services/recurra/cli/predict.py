"""`recurra predict`."""

import sys
import threading
from collections.abc import Iterable, Iterator
from itertools import count
from queue import Queue
from typing import Annotated, TypeVar

import typer

from recurra.cli import options
from recurra.core.decoding import Decoding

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
    beam: options.Beam = 0,
    alternatives: options.Alternatives = 0,
    max_tokens: options.MaxTokens = 0,
) -> None:
    """Answer each line of text, in order. CoNLL-U comes back as CoNLL-U."""
    from recurra import tasks
    from recurra.cli.output import as_object, json_line, warn_of_cuts
    from recurra.tasks.recipe import check_recipe

    with options.predictor(store, server, device, float_only) as predictor:
        info = predictor.model(name)
        data = tasks.data_side(info.task)
        recipe = check_recipe(data.RECIPE, info.recipe)
        inputs = (item for file in files or ["-"] for item in data.read_inputs(file, recipe))
        decoding, numbers = Decoding(beam, alternatives, max_tokens).checked(), count(1)
        for batch in _as_available(inputs):
            results = predictor.predict_many(
                info.reference, [item.data for item in batch], decoding=decoding
            )
            if as_json:
                lines = [json_line(as_object(r, data.ANSWER)) + "\n" for r in results]
            else:
                lines = [item.render(result) for item, result in zip(batch, results, strict=True)]
                for result, number in zip(results, numbers, strict=False):
                    warn_of_cuts(result.passages, f"input {number}")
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
