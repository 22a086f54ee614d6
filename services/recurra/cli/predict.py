"""`recurra predict`."""

import sys
import threading
from collections.abc import Iterable, Iterator
from enum import StrEnum
from functools import partial
from itertools import count
from queue import Queue
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from recurra.api.decoding import Decoding
from recurra.cli import options
from recurra.core.errors import BadInput, RecurraError
from recurra.io.files import UTF_8
from recurra.kinds.chunks import Data

if TYPE_CHECKING:
    from recurra.kinds.results import Result
    from recurra.recipes.base import Recipe
    from recurra.tasks.base import Input, Predict, Task

_T = TypeVar("_T")
_BATCH = 512


class Subtitles(StrEnum):
    srt = "srt"
    vtt = "vtt"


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
    beam: options.Beam = 0,
    alternatives: options.Alternatives = 0,
    max_tokens: options.MaxTokens = 0,
    phrases: options.Phrases = None,
    phrase_file: options.PhraseFile = None,
    boost: options.Boost = 0.0,
    vocabulary: options.Vocabulary = None,
    temperature: options.Temperature = 1.0,
    top_k: options.TopK = 0,
    top_p: options.TopP = 1.0,
    stops: options.Stops = None,
    seed: options.Seed = 0,
    score: options.Score = False,
    encoding: options.Encoding = UTF_8,
    subtitles: Annotated[
        Subtitles | None, typer.Option("--format", help="Write one recording's subtitles.")
    ] = None,
) -> None:
    """Answer each line of text, or each audio file, in order. CoNLL-U comes back as CoNLL-U."""
    from recurra import tasks
    from recurra.cli.output import warn_of_cuts
    from recurra.kinds.objects import as_object, json_line
    from recurra.kinds.utterances import Utterance
    from recurra.recipes.base import check_recipe

    numbers = Decoding(beam, alternatives, max_tokens, boost=boost)
    numbers = options.with_sampling(numbers, temperature, top_k, top_p, stops, seed, score)
    decoding = options.with_lists(numbers, phrases, phrase_file, vocabulary)
    with options.predictor(store, server, device, float_only) as predictor:
        info = predictor.model(name)
        data = tasks.get(info.task)
        if subtitles and (
            as_json or len(files or ()) > 1 or data.result_kind.item_type is not Utterance
        ):
            raise BadInput("--format takes a speech model and one recording, and no --json")
        recipe = check_recipe(data.recipe_class, {**info.recipe, "encoding": encoding})
        inputs = (item for file in files or ["-"] for item in _read(data, file, recipe))
        predict, place = (
            partial(predictor.predict_many, info.reference, decoding=decoding),
            count(1),
        )
        for batch, results in _answered(inputs, predict):
            if subtitles:
                from recurra.cli.subtitles import srt, vtt

                lines = [(srt if subtitles == "srt" else vtt)(r.utterances) for r in results]
            elif as_json:
                lines = [
                    json_line(as_object(r, data.result_kind.item_type, info.labels)) + "\n"
                    for r in results
                ]
            else:
                lines = [item.render(result) for item, result in zip(batch, results, strict=True)]
                for result, number in zip(results, place, strict=False):
                    warn_of_cuts(result.passages, f"input {number}")
            sys.stdout.write("".join(lines))
            sys.stdout.flush()


def _read(data: "Task[Any, Any]", file: str, recipe: "Recipe") -> Iterator["Input"]:
    """A file's inputs, each with a place. A whole file needs none: its errors have its name."""
    for number, item in enumerate(data.read_inputs(file, recipe), 1):
        named = item.place or callable(item.data)
        yield item if named else item._replace(place=f"{file}: input {number}")


def _answered(
    inputs: Iterable["Input"], predict: "Predict"
) -> Iterator[tuple[list["Input"], list["Result"]]]:
    """Batches with their results, up to the first bad input. Then its error is raised."""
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


def _loaded(batch: list["Input"]) -> Iterator[Data]:
    for index, item in enumerate(batch):
        try:
            yield item.load()
        except RecurraError as error:
            error.index = index
            raise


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
