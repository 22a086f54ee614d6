"""Tokens and entities in protobuf."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from recurra.kinds.columns import Columns, make_all
from recurra.kinds.tokens import TOKENS, Token, spans_in
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results.base import ResultCodec, Rows

_token_fields = attrgetter(*Token._fields)


class _TokenCodec(ResultCodec):
    def write(self, items: Iterable[tuple[Any, ...]], field: Any) -> None:
        add = field.add
        for text, start, end, label, score, boundary in items:
            token = add()  # assigning takes a fifth less time than keyword arguments do
            token.text, token.start, token.end = text, start, end
            token.label, token.score = label, score
            if boundary:
                token.boundary = boundary

    def read(self, field: Iterable[pb.Token]) -> list[Token]:
        return make_all(Token, map(_token_fields, field))

    def write_finals(self, final: Columns, response: pb.MultiplexResponse) -> None:
        write_columns(final, response.final)

    def read_finals(self, response: pb.MultiplexResponse) -> Rows:
        return read_columns(response.final)

    def write_partials(self, partials: Columns, response: pb.MultiplexResponse) -> None:
        write_columns(partials, response.provisional)

    def read_partials(self, response: pb.MultiplexResponse) -> Rows | None:
        return read_columns(response.provisional) if response.HasField("provisional") else None

    def write_stream_partial(self, partial: Columns, response: pb.StreamTextResponse) -> None:
        self.write(zip(*partial.fields, strict=True), response.provisional)


def write_spans(tokens: Sequence[Token], field: Any) -> int:
    """Append the entities that `tokens` mark to a repeated field, and return their number."""
    spans = spans_in(tokens)
    for span in spans:
        field.add(**span._asdict())
    return len(spans)


def write_columns(columns: Columns, message: pb.TokenColumns) -> None:
    """Write several lists of tokens, a column for each field."""
    message.counts.extend(columns.counts)
    for field, values in zip(_token_fields(message), columns.fields, strict=True):
        field.extend(values)


def read_columns(message: pb.TokenColumns) -> Rows:
    """Read the lists of tokens that `write_columns` wrote."""
    # Slicing a repeated field is the fastest way to make it a list.
    return Columns(message.counts[:], [field[:] for field in _token_fields(message)]).rows()


CODEC = _TokenCodec(TOKENS, {pb.StreamTextResponse: "final"}, multiplex_field="final")
