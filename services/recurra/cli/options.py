"""The options that commands share, and the store or server that they select."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from recurra.api.decoding import Decoding
from recurra.api.devices import parse_device
from recurra.core.errors import BadInput
from recurra.io.files import read_lines

if TYPE_CHECKING:
    from recurra.api.predictor import Predictor

DEFAULT_STORE = "models"


Name = Annotated[str, typer.Argument(metavar="NAME", help="A model: NAME or NAME@VERSION.")]
Models = Annotated[
    str,
    typer.Option(
        "--models",
        metavar="DIR|URL",
        envvar="RECURRA_MODELS",
        help="The model store: a folder or URL.",
    ),
]
Server = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT", help="Use this running server instead of loading the model here."
    ),
]
Listen = Annotated[
    str,
    typer.Option(metavar="HOST:PORT", help="The address to listen on. Port 0 takes a free one."),
]
Metrics = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")
]
TlsCert = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Serve TLS with this PEM certificate chain.")
]
TlsKey = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The PEM private key of --tls-cert.")
]
AllowAnyone = Annotated[
    bool, typer.Option("--allow-anyone", help="Serve other machines even though no token is set.")
]


def _checked_device(name: str) -> str:
    parse_device(name)
    return name


Device = Annotated[
    str,
    typer.Option(
        metavar="auto|cpu|cuda[:N]",
        callback=_checked_device,
        help="The device that models run on in this process.",
    ),
]
PublishAs = Annotated[
    str, typer.Option("--name", metavar="NAME", help="The name to publish the model under.")
]
Promote = Annotated[bool, typer.Option(help="Make the new version the live one.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Float = Annotated[bool, typer.Option("--float", help="Run in float even where int8 is allowed.")]
Beam = Annotated[
    int, typer.Option(metavar="N", show_default=False, help="Beam width; 1 is greedy.")
]
Alternatives = Annotated[
    int,
    typer.Option(
        metavar="N", show_default=False, help="Also give the N best hypotheses, with --json."
    ),
]
MaxTokens = Annotated[
    int,
    typer.Option(
        metavar="N",
        show_default=False,
        help="The most tokens to generate for a sentence or prompt.",
    ),
]
Temperature = Annotated[
    float, typer.Option(metavar="X", help="The sampling temperature; 0 takes the likeliest token.")
]
TopK = Annotated[
    int, typer.Option(metavar="N", show_default=False, help="Sample from the N likeliest tokens.")
]
TopP = Annotated[
    float,
    typer.Option(
        metavar="X", help="Sample from the likeliest tokens whose probabilities sum to X."
    ),
]
Stops = Annotated[
    list[str] | None,
    typer.Option(
        "--stop",
        metavar="TEXT",
        help="Stop generating at this text; \\n is a line break. Repeatable.",
    ),
]
Seed = Annotated[int, typer.Option(metavar="N", help="The random seed for sampling.")]
Score = Annotated[bool, typer.Option("--score", help="Score the input text instead of generating.")]
Encoding = Annotated[
    str, typer.Option(metavar="NAME", help="The encoding of the text files, such as latin-1.")
]
Phrases = Annotated[
    list[str] | None,
    typer.Option(
        "--phrase", metavar="TEXT", help="A phrase for speech recognition to favour. Repeatable."
    ),
]
PhraseFile = Annotated[
    str | None,
    typer.Option("--phrases", metavar="FILE", help="A file of phrases to favour, one a line."),
]
Boost = Annotated[
    float,
    typer.Option(
        metavar="X", show_default=False, help="How strongly to favour the phrases, up to 10."
    ),
]
Vocabulary = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A file of the only words to recognise, one a line."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. Repeatable."),
]


def announcer(address: str) -> Callable[[], None]:
    """Return the callback that prints a service's address once it is ready."""
    return lambda: print(f"listening on {address}", flush=True)


def with_lists(
    decoding: Decoding, phrases: list[str] | None, phrase_file: str | None, vocabulary: str | None
) -> Decoding:
    """Add the phrases to favour and the vocabulary to `decoding`, reading their files."""

    def entries(file: str | None) -> list[str]:
        found = [line.strip() for _, line in read_lines(file) if line.strip()] if file else []
        if file and not found:
            raise BadInput(f"{file} is empty")
        return found

    favoured = [*(phrases or ()), *entries(phrase_file)]
    return decoding._replace(phrases=favoured, vocabulary=entries(vocabulary)).checked()


@contextmanager
def predictor(
    store: str, server: str | None, device: str, float_only: bool = False
) -> Iterator["Predictor"]:
    """Open a client of `server` if one is given, and otherwise run the store's models here."""
    if server is None:
        from recurra.catalog.local import Local

        local = Local(store, device=device, int8=not float_only)
        if device == "auto" and local.device.worth_saying:
            print(f"running on {local.device.name}: {local.device.reason}", file=sys.stderr)
        yield local
        return
    if float_only or device != "auto":
        raise BadInput("with --server, the server chooses --device and --float")
    from recurra.client import Client

    with Client(server) as client:
        yield client
