"""Between the core types and protobuf messages, in both directions."""

import json
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from recurra.core.chunks import Data
from recurra.core.errors import BadInput
from recurra.core.results import Columns, ModelInfo, Token, make_tokens
from recurra.v1 import inference_pb2 as pb

_token_fields = attrgetter(*Token._fields)
_SCALARS = ("name", "version", "task", "credit", "license", "device", "precision", "problem")


def write_input(data: Data, field: Any) -> None:
    if isinstance(data, str):
        field.add(text=data)
    else:
        field.add(words={"words": data})


def read_input(message: pb.Input) -> Data:
    kind = message.WhichOneof("data")
    if kind is None:
        raise BadInput("an input has neither `text` nor `words`")
    return message.text if kind == "text" else message.words.words[:]


def write_tokens(tokens: Iterable[tuple[Any, ...]], field: Any) -> None:
    add = field.add
    for text, start, end, label, score, boundary in tokens:
        add(text=text, start=start, end=end, label=label, score=score, boundary=boundary)


def read_tokens(field: Iterable[pb.Token]) -> list[Token]:
    return make_tokens(map(_token_fields, field))


def write_columns(columns: Columns, message: pb.TokenColumns) -> None:
    message.counts.extend(columns.counts)
    for field, values in zip(_token_fields(message), columns.fields, strict=True):
        field.extend(values)


def read_columns(message: pb.TokenColumns) -> Columns:
    # Slicing a repeated field is the fastest way to make it a list.
    return Columns(message.counts[:], [field[:] for field in _token_fields(message)])


def write_info(info: ModelInfo) -> pb.ModelInfo:
    scalars = {name: getattr(info, name) for name in _SCALARS}
    recipe = json.dumps(info.recipe)
    return pb.ModelInfo(**scalars, scores=info.scores, labels=info.labels, recipe_json=recipe)


def read_info(message: pb.ModelInfo) -> ModelInfo:
    scalars = {name: getattr(message, name) for name in _SCALARS}
    recipe = json.loads(message.recipe_json)
    return ModelInfo(
        **scalars, scores=dict(message.scores), labels=message.labels[:], recipe=recipe
    )
