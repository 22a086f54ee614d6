"""Results in protobuf. Each result kind has a module here, of its name, that defines `CODEC`."""

import importlib
import pkgutil

from recurra.kinds.results import Result
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results import tokens
from recurra.wire.results.base import ResultCodec

# Tokens come first, because their messages are the smallest and so gain most from a quick search.
_CODECS: list[ResultCodec] = [tokens.CODEC] + [
    importlib.import_module(f"{__name__}.{module.name}").CODEC
    for module in pkgutil.iter_modules(__path__)
    if module.name not in ("base", "tokens")
]
CODEC_OF: dict[type, ResultCodec] = {codec.kind.item_type: codec for codec in _CODECS}
"""The codec of each type of result item."""


def write_result(result: Result, message: pb.Result, spans: bool) -> None:
    """Write the answer to one input of `Predict`, with its entities if `spans` is set."""
    if items := result.items:
        codec = CODEC_OF[type(items[0])]
        codec.write(items, getattr(message, codec.kind.name))
        if spans:
            tokens.write_spans(items, message.spans)


def read_result(message: pb.Result) -> Result:
    """Read the answer to one input of `Predict`."""
    for codec in _CODECS:
        if field := getattr(message, codec.kind.name):
            return Result(codec.read(field))
    return Result([])


def codec_of_response(response: pb.MultiplexResponse) -> ResultCodec:
    """Return the codec of the results in a response, which are all of one kind."""
    for codec in _CODECS:
        if response.HasField(codec.multiplex_field):  # type: ignore[arg-type]
            return codec
    return tokens.CODEC
