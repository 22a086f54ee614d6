"""Between the core types and protobuf messages, in both directions."""

import json
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter
from typing import Any

from recurra.core.chunks import Data
from recurra.core.decoding import MODELS_CHOICE, Decoding
from recurra.core.errors import BadInput
from recurra.core.results import Alternative, Columns, ModelInfo, Passage, Result, Token, make_all
from recurra.v1 import inference_pb2 as pb

_token_fields = attrgetter(*Token._fields)
_passage_scalars = attrgetter(*Passage._fields[:-1])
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
    return make_all(Token, map(_token_fields, field))


def write_passages(passages: Iterable[tuple[Any, ...]], field: Any) -> None:
    for *scalars, alternatives in passages:
        message = field.add(**dict(zip(Passage._fields, scalars, strict=False)))
        for text, score in alternatives:
            message.alternatives.add(text=text, score=score)


def read_passages(field: Iterable[pb.Passage]) -> list[Passage]:
    return [
        Passage._make(
            (*_passage_scalars(one), tuple(Alternative(a.text, a.score) for a in one.alternatives))
        )
        for one in field
    ]


def write_result(result: Result, message: pb.Result) -> None:
    if result.tokens:
        write_tokens(result.tokens, message.tokens)
    else:
        write_passages(result.passages, message.passages)


def read_result(message: pb.Result) -> Result:
    return Result.of(read_tokens(message.tokens) or read_passages(message.passages))


def write_decoding(decoding: Decoding) -> pb.Decoding | None:
    return pb.Decoding(**decoding.checked()._asdict()) if any(decoding) else None


def read_decoding(holder: pb.PredictRequest | pb.StreamConfig) -> Decoding:
    if not holder.HasField("decoding"):
        return MODELS_CHOICE
    return Decoding(*attrgetter(*Decoding._fields)(holder.decoding))


def write_finals(final: Columns, response: pb.MultiplexResponse) -> None:
    if final.kind is Token:
        write_columns(final, response.final)
    else:
        response.passages.counts.extend(final.counts)
        write_passages(zip(*final.fields, strict=True), response.passages.passages)


def read_finals(response: pb.MultiplexResponse) -> list[list[Any]]:
    if not response.HasField("passages"):
        return read_columns(response.final).rows()
    passages = iter(read_passages(response.passages.passages))
    return [list(islice(passages, count)) for count in response.passages.counts]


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
