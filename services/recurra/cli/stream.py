"""`recurra stream`."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from recurra.cli import options
from recurra.core.decoding import Decoding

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
    device: options.Device = options.DeviceChoice.auto,
    float_only: options.Float = False,
    beam: options.Beam = 0,
    alternatives: options.Alternatives = 0,
    max_tokens: options.MaxTokens = 0,
) -> None:
    """Send text as it arrives, and print results as they come. --json adds provisional ones."""
    from recurra.core.files import read_as_it_comes

    with options.predictor(store, server, device, float_only) as predictor:
        # Plain output has no use for provisional labels, but shows a translation as it grows.
        finals_only = not as_json and bool(predictor.model(name).labels)
        decoding = Decoding(beam, alternatives, max_tokens)
        chunks = read_as_it_comes(file)
        updates = predictor.stream(name, chunks, finals_only=finals_only, decoding=decoding)
        (_print_json if as_json else _print_plain)(updates)


def _print_json(updates: Iterable["Update"]) -> None:
    from recurra.cli.output import as_object, json_line
    from recurra.core.results import Result

    shown = None
    for final, provisional in updates:
        for items, is_final in (final, True), (provisional if provisional != shown else [], False):
            if items:
                print(json_line(as_object(Result.of(items), type(items[0])) | {"final": is_final}))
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
