"""The options that commands share, and the store or server that they select."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from recurra.api.decoding import Decoding
from recurra.api.devices import parse_device
from recurra.core.errors import BadInput
from recurra.io.files import read_lines

if TYPE_CHECKING:
    from recurra.api.predictor import Predictor

DEFAULT_STORE = "models"


def option(metavar: str, meaning: str, *flags: str, **settings: Any) -> Any:
    """Declare an option that takes a value. Its flag is the parameter's name unless given."""
    return typer.Option(*flags, metavar=metavar, help=meaning, **settings)


def repeatable(flag: str, metavar: str, meaning: str) -> Any:
    """Declare an option that may be given several times."""
    return option(metavar, f"{meaning} Repeatable.", flag)


Name = Annotated[str, typer.Argument(metavar="NAME", help="A model: NAME or NAME@VERSION.")]
Models = Annotated[
    str, option("DIR|URL", "The model store: a folder or URL.", "--models", envvar="RECURRA_MODELS")
]
Server = Annotated[
    str | None, option("HOST:PORT", "Use this running server instead of loading the model here.")
]
Listen = Annotated[str, option("HOST:PORT", "The address to listen on. Port 0 takes a free one.")]
Metrics = Annotated[str | None, option("HOST:PORT", "Serve Prometheus metrics here.")]
TlsCert = Annotated[Path | None, option("FILE", "Serve TLS with this PEM certificate chain.")]
TlsKey = Annotated[Path | None, option("FILE", "The PEM private key of --tls-cert.")]
AllowAnyone = Annotated[
    bool, typer.Option("--allow-anyone", help="Serve other machines even though no token is set.")
]


def _checked_device(name: str) -> str:
    parse_device(name)
    return name


Device = Annotated[
    str,
    option(
        "auto|cpu|cuda[:N]",
        "The device that models run on in this process.",
        callback=_checked_device,
    ),
]
PublishAs = Annotated[str, option("NAME", "The name to publish the model under.", "--name")]
Promote = Annotated[bool, typer.Option(help="Make the new version the live one.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Float = Annotated[bool, typer.Option("--float", help="Run in float even where int8 is allowed.")]
Beam = Annotated[int, option("N", "Beam width; 1 is greedy.", show_default=False)]
Alternatives = Annotated[
    int, option("N", "Also give the N best hypotheses, with --json.", show_default=False)
]
MaxTokens = Annotated[
    int, option("N", "The most tokens to generate for a sentence or prompt.", show_default=False)
]
Temperature = Annotated[
    float, option("X", "The sampling temperature; 0 takes the likeliest token.")
]
TopK = Annotated[int, option("N", "Sample from the N likeliest tokens.", show_default=False)]
TopP = Annotated[
    float, option("X", "Sample from the likeliest tokens whose probabilities sum to X.")
]
Stops = Annotated[
    list[str] | None,
    repeatable("--stop", "TEXT", "Stop generating at this text; \\n is a line break."),
]
Seed = Annotated[int, option("N", "The random seed for sampling.")]
Score = Annotated[bool, typer.Option("--score", help="Score the input text instead of generating.")]
Encoding = Annotated[str, option("NAME", "The encoding of the text files, such as latin-1.")]
Phrases = Annotated[
    list[str] | None, repeatable("--phrase", "TEXT", "A phrase for speech recognition to favour.")
]
PhraseFile = Annotated[
    str | None, option("FILE", "A file of phrases to favour, one a line.", "--phrases")
]
Boost = Annotated[
    float, option("X", "How strongly to favour the phrases, up to 10.", show_default=False)
]
Vocabulary = Annotated[
    str | None, option("FILE", "A file of the only words to recognise, one a line.")
]
Overrides = Annotated[list[str] | None, repeatable("--set", "KEY=VALUE", "Override a recipe key.")]


def announcer(address: str) -> Callable[[], None]:
    """Return the callback that prints a service's address once it is ready."""
    return lambda: print(f"listening on {address}", flush=True)


def with_phrases(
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
        if device == "auto" and local.device.should_announce:
            print(f"running on {local.device.name}: {local.device.reason}", file=sys.stderr)
        yield local
        return
    if float_only or device != "auto":
        raise BadInput("with --server, the server chooses --device and --float")
    from recurra.client import Client

    with Client(server) as client:
        yield client
