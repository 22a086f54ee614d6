"""`recurra stream`: send a file or standard input as it arrives, and print results as they come."""

import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.cli import options
from recurra.cli.decoding import with_decoding_options
from recurra.core.errors import BadInput

if TYPE_CHECKING:
    from recurra.kinds.base import ResultKind
    from recurra.kinds.chunks import Chunk, Sent
    from recurra.kinds.results import Update

_CLEAR_LINE = "\r\x1b[K"


@with_decoding_options
def command(
    name: options.Name,
    file: Annotated[
        str, typer.Argument(metavar="[FILE]", help="Standard input if none, or -.")
    ] = "-",
    as_json: options.Json = False,
    store: options.Models = options.DEFAULT_STORE,
    server: options.Server = None,
    device: options.Device = "auto",
    float_only: options.Float = False,
    decoding: Decoding = DEFAULT_DECODING,
    rate: Annotated[
        int | None, typer.Option(metavar="HZ", help="The input is raw audio at this rate.")
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Of text: utf-8 unless given. Of raw audio: pcm16, float32, mulaw or alaw.",
        ),
    ] = None,
    channels: Annotated[int | None, typer.Option(metavar="N", help="Of raw audio.")] = None,
    fast: Annotated[
        bool, typer.Option("--fast", help="Send an audio file at once, not at speaking pace.")
    ] = False,
) -> None:
    """Send text or audio as it arrives, and print results as they come.

    --json adds provisional ones.
    """
    from recurra import tasks
    from recurra.cli.listen import audio_chunks
    from recurra.io.files import UTF_8, read_as_it_comes
    from recurra.kinds.audio import AUDIO, SAMPLE_BYTES, AudioFormat
    from recurra.kinds.base import result_kind
    from recurra.recipes.base import check_recipe
    from recurra.tasks.describe import with_kinds

    if rate is None and (encoding in SAMPLE_BYTES or channels):
        raise BadInput("raw audio needs its --rate too")
    raw = None if rate is None else AudioFormat(rate, encoding or "pcm16", channels or 1)
    with options.predictor(store, server, device, float_only) as predictor:
        info = with_kinds(predictor.model(name))
        task, kind = tasks.get(info.task), result_kind(info.result_kind)
        audio = raw
        chunks: Iterable[Sent] | None
        if info.input_kind == AUDIO.name:
            if encoding and not raw:
                raise BadInput("--encoding is for text, or for raw audio with its --rate")
            audio, chunks = audio_chunks(file, raw, paced=not fast)
        else:
            encoding = UTF_8 if raw else encoding or UTF_8  # the model will refuse raw audio
            recipe = check_recipe(task.recipe_class, {**info.recipe, "encoding": encoding})
            if (chunks := task.read_chunks(file, recipe)) is None:
                text = read_as_it_comes(file, encoding)
                chunks = _flushed_lines(text) if task.flushes_lines else text
            else:  # of the answers to structured input, only written text has a plain form
                as_json = as_json or not kind.streams_in_parts
        # Plain output has no use for provisional labels, but shows a translation as it grows.
        finals_only = not (as_json or kind.streams_in_parts or kind.previews_partials)
        updates = predictor.stream(
            info.reference, chunks, finals_only=finals_only, decoding=decoding, audio=audio
        )
        if as_json:
            _print_json(updates, kind, info.labels)
        elif task.flushes_lines or kind.as_running_text([], False) is None:
            _print_lines(updates, kind)
        else:
            _print_running_text(updates, kind)


def _flushed_lines(pieces: Iterable[str]) -> Iterator["Chunk"]:
    """Replace each line break by a flush, so that a line is an input, as it is for `predict`."""
    from recurra.kinds.chunks import FLUSH

    for piece in pieces:
        for part in filter(None, re.split("(\n)", piece)):
            yield FLUSH if part == "\n" else part


def _print_json(
    updates: Iterable["Update"], kind: "ResultKind[Any]", labels: Sequence[str]
) -> None:
    """Print the finals as JSON lines, and the partial result whenever it changes."""
    from recurra.kinds.objects import json_line

    shown = None
    for final, provisional in updates:
        for items, is_final in (final, True), (provisional if provisional != shown else [], False):
            for one in kind.stream_objects(items, labels, is_final):
                print(json_line(one | {"final": is_final}))
        shown = provisional
        sys.stdout.flush()


def _print_lines(updates: Iterable["Update"], kind: "ResultKind[Any]") -> None:
    """Print a line a result. A terminal may show the partial result where that line will be."""
    preview = kind.previews_partials and sys.stdout.isatty()
    for final, provisional in updates:
        text = kind.as_lines(final)
        if preview:
            tail = kind.text(provisional)[1 - shutil.get_terminal_size().columns :]
            text = _CLEAR_LINE + text + tail
        print(text, end="", flush=True)


def _print_running_text(updates: Iterable["Update"], kind: "ResultKind[Any]") -> None:
    """Print the finals as one text, with warnings on standard error."""
    started = False
    try:
        for update in updates:
            print(kind.as_running_text(update.final, started), end="", flush=True)
            started = started or bool(update.final)
            for offset, warning in kind.warnings(update.final):
                print(f"warning: at character {offset}: {warning}", file=sys.stderr)
    finally:
        if started:
            print()
