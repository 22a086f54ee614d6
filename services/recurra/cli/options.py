"""The options that commands share, and the store or server that they select."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from recurra.core.errors import BadInput

if TYPE_CHECKING:
    from recurra.core.predictor import Predictor

DEFAULT_STORE = "models"


class DeviceChoice(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


Name = Annotated[str, typer.Argument(metavar="NAME", help="A model: NAME or NAME@VERSION.")]
Models = Annotated[
    str, typer.Option("--models", metavar="DIR", envvar="RECURRA_MODELS", help="The model store.")
]
Server = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Use this running server in place of the store."),
]
Device = Annotated[DeviceChoice, typer.Option(help="Where a model runs in this process.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Float = Annotated[bool, typer.Option("--float", help="Run in float even where int8 is allowed.")]
Beam = Annotated[
    int, typer.Option(metavar="N", show_default=False, help="Beam width; 1 is greedy.")
]
Alternatives = Annotated[
    int, typer.Option(metavar="N", show_default=False, help="List the N best, with --json.")
]
MaxTokens = Annotated[
    int, typer.Option(metavar="N", show_default=False, help="The longest output for a sentence.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key.")
]


@contextmanager
def predictor(
    store: str, server: str | None, device: DeviceChoice, float_only: bool = False
) -> Iterator["Predictor"]:
    if server is None:
        from recurra.catalog.local import Local

        yield Local(store, device=device, int8=not float_only)
        return
    if float_only or device != DeviceChoice.auto:
        raise BadInput("with --server, the server chooses --device and --float")
    from recurra.client import Client

    with Client(server) as client:
        yield client
