"""`recurra stream`."""

import shutil
import sys
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from recurra.cli import options
from recurra.core.decoding import Decoding
from recurra.core.errors import BadInput

if TYPE_CHECKING:
    from recurra.core.results import Update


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
    rate: Annotated[
        int | None, typer.Option(metavar="HZ", help="The input is raw audio at this rate.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="pcm16|float32|mulaw|alaw", help="Of raw audio.")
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
    from recurra.core.audio import AudioFormat
    from recurra.core.files import read_as_it_comes
    from recurra.core.results import Passage, Utterance

    if rate is None and (encoding or channels):
        raise BadInput("raw audio needs its --rate too")
    raw = None if rate is None else AudioFormat(rate, encoding or "pcm16", channels or 1)
    numbers = Decoding(beam, alternatives, max_tokens, boost=boost)
    decoding = options.with_lists(numbers, phrases, phrase_file, vocabulary)
    with options.predictor(store, server, device, float_only) as predictor:
        info = predictor.model(name)
        kind = tasks.data_side(info.task).ANSWER
        stream = partial(predictor.stream, info.reference, decoding=decoding)
        if kind is Utterance:
            audio, chunks = audio_chunks(file, raw, paced=not fast)
            (_print_json if as_json else _print_speech)(stream(chunks, audio=audio))
            return
        # Plain output has no use for provisional labels, but shows a translation as it grows.
        finals_only = not as_json and kind is not Passage
        updates = stream(read_as_it_comes(file), finals_only=finals_only, audio=raw)
        (_print_json if as_json else _print_plain)(updates)


def _print_speech(updates: Iterable["Update"]) -> None:
    """A line an utterance. On a terminal, the interim text shows where that line will be."""
    live = sys.stdout.isatty()
    for final, provisional in updates:
        parts = ["\r\x1b[K" * live, *(utterance.text + "\n" for utterance in final)]
        if live and provisional:
            parts.append(provisional[0].text[1 - shutil.get_terminal_size().columns :])
        print("".join(parts), end="", flush=True)


def _print_json(updates: Iterable["Update"]) -> None:
    from recurra.cli.output import as_object, json_line
    from recurra.core.results import Result

    shown = None
    for final, provisional in updates:
        for items, is_final in (final, True), (provisional if provisional != shown else [], False):
            if items:
                shape = as_object(Result.of(items), type(items[0]))
                if "utterances" in shape and not is_final:
                    shape = {"text": shape["text"], "score": None}
                print(json_line(shape | {"final": is_final}))
        shown = provisional
        sys.stdout.flush()


def _print_plain(updates: Iterable["Update"]) -> None:
    from recurra.cli.output import warn_of_cuts
    from recurra.core.results import Result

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
