"""`recurra stream`."""

import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from recurra.api.decoding import Decoding
from recurra.cli import options
from recurra.core.errors import BadInput
from recurra.kinds.chunks import FLUSH, Chunk

if TYPE_CHECKING:
    from recurra.kinds.results import Update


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
    from recurra.kinds.audio import SAMPLE_BYTES, AudioFormat
    from recurra.kinds.passages import Passage
    from recurra.kinds.utterances import Utterance
    from recurra.recipes.base import check_recipe

    if rate is None and (encoding in SAMPLE_BYTES or channels):
        raise BadInput("raw audio needs its --rate too")
    raw = None if rate is None else AudioFormat(rate, encoding or "pcm16", channels or 1)
    numbers = Decoding(beam, alternatives, max_tokens, boost=boost)
    numbers = options.with_sampling(numbers, temperature, top_k, top_p, stops, seed, score)
    decoding = options.with_lists(numbers, phrases, phrase_file, vocabulary)
    with options.predictor(store, server, device, float_only) as predictor:
        info = predictor.model(name)
        data = tasks.get(info.task)
        kind = data.result_kind.item_type
        stream = partial(predictor.stream, info.reference, decoding=decoding)
        if kind is Utterance:
            if encoding and not raw:
                raise BadInput("--encoding is for text, or for raw audio with its --rate")
            audio, chunks = audio_chunks(file, raw, paced=not fast)
            (_print_json if as_json else _print_speech)(stream(chunks, audio=audio))
            return
        recipe = check_recipe(data.recipe_class, {**info.recipe, "encoding": encoding or UTF_8})
        if (own_chunks := data.read_chunks(file, recipe)) is not None:
            own = stream(own_chunks)
            _print_plain(own) if kind is Passage and not as_json else _print_json(own, info.labels)
            return
        # Plain output has no use for provisional labels, but shows a translation as it grows.
        finals_only = not as_json and kind is not Passage
        text = read_as_it_comes(file, UTF_8 if raw else encoding or UTF_8)
        updates = stream(
            _flushed_lines(text) if data.flushes_lines else text, finals_only=finals_only, audio=raw
        )
        if as_json:
            _print_json(updates, info.labels)
        else:
            (_print_lines if data.flushes_lines else _print_plain)(updates)


def _flushed_lines(pieces: Iterable[str]) -> Iterator[Chunk]:
    """A line is an input, as it is for `predict`."""
    for piece in pieces:
        for part in filter(None, re.split("(\n)", piece)):
            yield FLUSH if part == "\n" else part


def _print_lines(updates: Iterable["Update"]) -> None:
    """Each input's answer ends with a line break."""
    from recurra.kinds.verdicts import Verdict

    for update in updates:
        for item in update.final:
            if isinstance(item, Verdict):
                print(f"{item.label}\t{item.score:.4f}")
            elif item.tokens:
                print(f"{item.score:.4f}\t{item.text}")
            else:
                print(item.text, end="\n" * item.done)
        sys.stdout.flush()


def _print_speech(updates: Iterable["Update"]) -> None:
    """A line an utterance. On a terminal, the interim text shows where that line will be."""
    live = sys.stdout.isatty()
    for final, provisional in updates:
        parts = ["\r\x1b[K" * live, *(utterance.text + "\n" for utterance in final)]
        if live and provisional:
            parts.append(provisional[0].text[1 - shutil.get_terminal_size().columns :])
        print("".join(parts), end="", flush=True)


def _print_json(updates: Iterable["Update"], labels: Sequence[str] = ()) -> None:
    from recurra.kinds.objects import json_line, stream_objects

    shown = None
    for final, provisional in updates:
        for items, is_final in (final, True), (provisional if provisional != shown else [], False):
            for shape in stream_objects(items, labels):
                if "utterances" in shape and not is_final:
                    shape = {"text": shape["text"], "score": None}
                print(json_line(shape | {"final": is_final}))
        shown = provisional
        sys.stdout.flush()


def _print_plain(updates: Iterable["Update"]) -> None:
    from recurra.cli.output import warn_of_cuts
    from recurra.kinds.results import Result

    started = False
    try:
        for update in updates:
            result = Result.of(update.final)
            parts = [result.text]
            for token in result.tokens:
                gap = "\n" if token.boundary else " "
                parts.append(f"{gap if started else ''}{token.text}/{token.label}")
                started = True
            print("".join(parts), end="", flush=True)
            for passage in result.passages:
                warn_of_cuts([passage], f"at character {passage.start}")
                started = True
    finally:
        if started:
            print()
