"""Turning JSON, a query string or a plain body into a model's inputs and decoding settings."""

import base64
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from recurra import tasks
from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.api.model_info import ModelInfo
from recurra.core.errors import BadInput, RecurraError
from recurra.core.recording import AudioFormat
from recurra.io.files import InMemory
from recurra.kinds.audio import Audio
from recurra.kinds.base import input_kind
from recurra.kinds.chunks import Data
from recurra.kinds.image import Image
from recurra.kinds.objects import JsonObject
from recurra.kinds.tensors import Tensors
from recurra.recipes.base import check_recipe

TABLE_SETTINGS = ("time_column", "series_column", "dates", "decimal")
"""The recipe keys that a query string may set, to say how a CSV body is read."""
_BOOLEANS = {"true": True, "1": True, "": True, "false": False, "0": False}


def refuse_unknown(given: Collection[str], known: Collection[str], what: str = "key") -> None:
    """Raise `BadInput` if any name that is `given` is not `known`."""
    for name in given:
        if name not in known:
            choices = f"use: {', '.join(known)}" if known else "none is taken here"
            raise BadInput(f"unknown {what} {name!r:.60}; {choices}")


def from_base64(name: str, value: object) -> bytes:
    """Decode the value of the key `name`, which is in base64."""
    try:
        if isinstance(value, str):
            return base64.b64decode(value, validate=True)
    except ValueError:
        pass
    raise BadInput(f"{name} is a string in base64")


def flag_from_json(given: JsonObject, name: str) -> bool:
    """Return the value of a key that is true or false, and false if it is absent."""
    if not isinstance(value := given.get(name, False), bool):
        raise BadInput(f"{name} is true or false, not {value!r:.60}")
    return value


def decoding_from_json(given: object) -> Decoding:
    """Validate an object of decoding settings. None gives the defaults."""
    if given is None or given == {}:
        return DEFAULT_DECODING
    if not isinstance(given, dict):
        raise BadInput('decoding is an object, such as {"beam": 4}')
    refuse_unknown(given, Decoding._fields, "decoding setting")
    for name, value in given.items():
        default = getattr(DEFAULT_DECODING, name)
        if isinstance(default, tuple) and not isinstance(value, list):
            raise BadInput(f"{name} is a list of strings, not {value!r:.60}")
        if isinstance(default, bool) != isinstance(value, bool):
            expected = "true or false" if isinstance(default, bool) else "a number"
            raise BadInput(f"{name} is {expected}, not {value!r:.60}")
    return Decoding(**given).checked()


def decoding_from_query(query: Collection[tuple[str, str]]) -> Decoding:
    """Read decoding settings from names and texts. A list's name is repeated for each entry."""
    given: JsonObject = {}
    for name, text in query:
        refuse_unknown([name], Decoding._fields, "parameter")
        default = getattr(DEFAULT_DECODING, name)
        if isinstance(default, tuple):
            given.setdefault(name, []).append(text)
        elif name in given:
            raise BadInput(f"{name} is given twice")
        else:
            given[name] = parse_parameter(name, text, type(default))
    return decoding_from_json(given)


def parse_parameter(name: str, text: str, kind: type) -> Any:
    """Parse a query parameter or a form's field as `bool`, `int` or `float`."""
    try:
        return _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise BadInput(f"{name} is {expected}, not {text!r:.60}") from None


def audio_format_from_json(given: object) -> AudioFormat:
    """Validate `{"rate": ..., "encoding": ..., "channels": ...}`. Only the rate is needed."""
    if not isinstance(given, dict) or "rate" not in given:
        raise BadInput('an audio format is an object with a rate, such as {"rate": 16000}')
    refuse_unknown(given, AudioFormat._fields)
    if not isinstance(given.get("encoding", ""), str):
        raise BadInput("an audio format's encoding is a string, such as pcm16")
    return AudioFormat(**given).checked()


def _text(value: object, _: ModelInfo) -> str:
    if not isinstance(value, str):
        raise BadInput('text is a string; give several as {"inputs": ["one", "two"]}')
    return value


def _words(value: object, _: ModelInfo) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(word, str) for word in value):
        raise BadInput("words is a list of strings")
    return value


def tensors_from_json(value: object, info: ModelInfo) -> Tensors:
    """Pack an object of nested lists by input name. Lists alone are the model's first input."""
    if not (dtypes := info.tensor_inputs):
        raise BadInput(f"{info.name} takes {input_kind(info.input_kind).description}, not values")
    named = value if isinstance(value, dict) else {next(iter(dtypes)): value}
    if info.usage.columns:  # only a model of time series has a meaning for a missing value
        named = {name: _with_gaps(rows) for name, rows in named.items()}
    return Tensors.from_lists(named, dtypes)


def _with_gaps(values: object, axes: int = 2) -> object:
    """Put NaN, which JSON lacks, in place of each null among rows of measurements."""
    if not (axes and isinstance(values, list)):
        return values
    return [math.nan if one is None else _with_gaps(one, axes - 1) for one in values]


_READERS: dict[str, Callable[[Any, ModelInfo], Data]] = {
    "text": _text,
    "words": _words,
    "values": tensors_from_json,
    "audio": lambda value, _: Audio(from_base64("audio", value)),
    "image": lambda value, _: Image(from_base64("image", value)),
}
INPUT_KEYS = tuple(_READERS)
"""The keys under which JSON gives an input."""


def input_from_json(given: object, info: ModelInfo) -> Data:
    """Read one whole input: a string, or an object with one of the `INPUT_KEYS`.

    Beside `audio`, `format` says that it is raw samples and not a file.
    """
    if isinstance(given, str):
        return given
    if isinstance(given, dict):
        if given.keys() == {"audio", "format"}:
            samples = from_base64("audio", given["audio"])
            return Audio(samples, audio_format_from_json(given["format"]))
        refuse_unknown(given, INPUT_KEYS)
        if len(given) == 1:
            ((key, value),) = given.items()
            return _READERS[key](value, info)
    raise BadInput(f"an input is an object with exactly one of: {', '.join(INPUT_KEYS)}")


def inputs_from_json(body: JsonObject, info: ModelInfo) -> list[Data]:
    """Read an object that is one input, or that lists several under `inputs`."""
    if "inputs" not in body:
        return [input_from_json(body, info)]
    if len(body) > 1 or not isinstance(body["inputs"], list):
        raise BadInput("inputs is a list, and only decoding may stand beside it")
    inputs: list[Data] = []
    try:
        for given in body["inputs"]:
            inputs.append(input_from_json(given, info))
    except RecurraError as error:
        raise error.of_input(len(inputs)) from None
    return inputs


def text_from_body(body: bytes, charset: str | None) -> str:
    """Decode a body of text. With no `charset` it is UTF-8, and may start with a BOM."""
    charset = charset or "utf-8"
    try:
        text = body.decode(charset)
        text.encode()  # some codecs can give a lone surrogate
    except (LookupError, ValueError):
        raise BadInput(
            f"the body is not text in {charset:.40}; name its charset in the Content-Type"
        ) from None
    return text.removeprefix("\ufeff")


def inputs_from_table(text: str, info: ModelInfo, settings: Mapping[str, str]) -> list[Data]:
    """Read a table as `recurra predict` reads a file: an input for each series in it."""
    task = tasks.get(info.task)
    recipe = check_recipe(task.recipe_class, {**info.recipe, **settings, "encoding": "utf-8"})
    return [one.load() for one in task.read_inputs(InMemory("body", text.encode()), recipe)]
