"""`recurra predict`: answer the inputs in files, in order."""

import sys
import threading
from collections.abc import Iterable, Iterator
from enum import StrEnum
from functools import partial
from itertools import count
from queue import Queue
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.cli import options
from recurra.cli.decoding import with_decoding_options
from recurra.core.errors import BadInput, RecurraError
from recurra.io.files import UTF_8

if TYPE_CHECKING:
    from recurra.kinds.chunks import Data
    from recurra.kinds.results import Result
    from recurra.recipes.base import Recipe
    from recurra.tasks.base import Input, Predict, Task

_T = TypeVar("_T")
_BATCH = 512


class Subtitles(StrEnum):
    """The formats of subtitles."""

    srt = "srt"
    vtt = "vtt"


@with_decoding_options
def command(
    name: options.Name,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Standard input if none, or -.")
    ] = None,
    as_json: options.Json = False,
    store: options.Models = options.DEFAULT_STORE,
    server: options.Server = None,
    device: options.Device = "auto",
    float_only: options.Float = False,
    decoding: Decoding = DEFAULT_DECODING,
    encoding: options.Encoding = UTF_8,
    subtitles: Annotated[
        Subtitles | None, typer.Option("--format", help="Write one recording's subtitles.")
    ] = None,
) -> None:
    """Answer each line of text, or each audio file, in order. CoNLL-U comes back as CoNLL-U."""
    from recurra import tasks
    from recurra.kinds.base import result_kind
    from recurra.kinds.objects import json_line
    from recurra.kinds.utterances import UTTERANCES
    from recurra.recipes.base import check_recipe
    from recurra.tasks.describe import with_kinds

    with options.predictor(store, server, device, float_only) as predictor:
        info = with_kinds(predictor.model(name))
        task, kind = tasks.get(info.task), result_kind(info.result_kind)
        if subtitles and (as_json or len(files or ()) > 1 or kind is not UTTERANCES):
            raise BadInput("--format takes a speech model and one recording, and no --json")
        recipe = check_recipe(task.recipe_class, {**info.recipe, "encoding": encoding})
        inputs = (item for file in files or ["-"] for item in _read(task, file, recipe))
        predict = partial(predictor.predict_many, info.reference, decoding=decoding)
        numbers = count(1)
        for batch, results in _answered(inputs, predict):
            if subtitles:
                from recurra.audio.subtitles import srt, vtt

                lines = [(srt if subtitles == "srt" else vtt)(r.utterances) for r in results]
            elif as_json:
                lines = [json_line(kind.as_object(r.items, info.labels)) + "\n" for r in results]
            else:
                lines = [item.render(result) for item, result in zip(batch, results, strict=True)]
                for result, number in zip(results, numbers, strict=False):
                    for _, warning in kind.warnings(result.items):
                        print(f"warning: input {number}: {warning}", file=sys.stderr)
            sys.stdout.write("".join(lines))
            sys.stdout.flush()


def _read(task: "Task[Any, Any]", file: str, recipe: "Recipe") -> Iterator["Input"]:
    """Yield a file's inputs, each with its place for errors. A whole file has its name already."""
    for number, item in enumerate(task.read_inputs(file, recipe), 1):
        named = item.place or callable(item.data)
        yield item if named else item._replace(place=f"{file}: input {number}")


def _answered(
    inputs: Iterable["Input"], predict: "Predict"
) -> Iterator[tuple[list["Input"], list["Result"]]]:
    """Yield batches with their results up to the first bad input, then raise its error."""
    for batch in _as_available(inputs):
        results, failure = None, None
        while results is None:
            try:
                results = predict(_loaded(batch))
            except RecurraError as error:
                if error.index is None:
                    raise
                # An earlier input may be bad too, since a batch is not answered in order.
                place, batch = batch[error.index].place, batch[: error.index]
                failure = error.of_input(error.index, place) if place else error
        if batch:
            yield batch, results
        if failure:
            raise failure


def _loaded(batch: list["Input"]) -> Iterator["Data"]:
    """Read each input's data, and mark any error with the input's index."""
    for index, item in enumerate(batch):
        try:
            yield item.load()
        except RecurraError as error:
            error.index = index
            raise


def _as_available(items: Iterable[_T]) -> Iterator[list[_T]]:
    """Yield batches of whatever has been read: large from a file, single from someone typing."""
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
