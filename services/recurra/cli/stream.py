"""`recurra stream`."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from recurra.cli import options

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
) -> None:
    """Send text as it arrives, and print results as they come. --json adds provisional ones."""
    from recurra.core.files import read_as_it_comes

    with options.predictor(store, server, device, float_only) as predictor:
        updates = predictor.stream(name, read_as_it_comes(file), finals_only=not as_json)
        (_print_json if as_json else _print_sentences)(updates)


def _print_json(updates: Iterable["Update"]) -> None:
    from recurra.cli.output import json_line, token_objects

    shown = None
    for final, provisional in updates:
        if final:
            print(json_line({"tokens": token_objects(final), "final": True}))
        if provisional and provisional != shown:
            print(json_line({"tokens": token_objects(provisional), "final": False}))
        shown = provisional
        sys.stdout.flush()


def _print_sentences(updates: Iterable["Update"]) -> None:
    started = False
    try:
        for update in updates:
            parts = []
            for token in update.final:
                gap = "\n" if token.boundary else " "
                parts.append(f"{gap if started else ''}{token.text}/{token.label}")
                started = True
            print("".join(parts), end="", flush=True)
    finally:
        if started:
            print()
