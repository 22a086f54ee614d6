"""The decoding options that `recurra predict` and `recurra stream` share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from recurra.api.decoding import Decoding
from recurra.cli import options


def _decoding(
    *,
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
) -> Decoding:
    decoding = Decoding(
        beam, alternatives, max_tokens, boost=boost, temperature=temperature, top_k=top_k,
        top_p=top_p, seed=seed, score_only=score,
    )  # fmt: skip
    stop = [one.replace("\\n", "\n") for one in stops or ()]
    return options.with_phrases(decoding._replace(stop=stop), phrases, phrase_file, vocabulary)


def with_decoding_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the decoding options in place of a command's `decoding` parameter."""
    shared = inspect.signature(_decoding).parameters

    @wraps(command)
    def run(**arguments: Any) -> None:
        decoding = _decoding(**{name: arguments.pop(name) for name in shared})
        command(**arguments, decoding=decoding)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for parameter in (shared.values() if own.name == "decoding" else [own])
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
