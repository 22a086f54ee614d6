"""Classifiers' verdicts in protobuf."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

from recurra.kinds.columns import Columns, make_all
from recurra.kinds.tokens import Token
from recurra.kinds.verdicts import VERDICTS, Verdict
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results import tokens
from recurra.wire.results.base import ResultCodec, Rows

_scalars = attrgetter("label", "score", "start", "end")


class _VerdictCodec(ResultCodec):
    def write(self, items: Iterable[Verdict], field: Any) -> None:
        for verdict in items:
            _write_one(verdict, field.add())

    def read(self, field: Iterable[pb.Verdict]) -> list[Verdict]:
        def lists(one: pb.Verdict) -> tuple[Any, Any]:
            nodes = tokens.read_columns(one.nodes)[0] if one.HasField("nodes") else ()
            # A map comes in any order, and a model's classes are sorted.
            return dict(sorted(one.probabilities.items())), tuple(nodes)

        return make_all(Verdict, [_scalars(one) + lists(one) for one in field])

    def write_finals(self, final: Columns, response: pb.MultiplexResponse) -> None:
        _write_columns(final, response.verdicts)

    def read_finals(self, response: pb.MultiplexResponse) -> Rows:
        return _read_columns(response.verdicts)

    def write_partials(self, partials: Columns, response: pb.MultiplexResponse) -> None:
        _write_columns(partials, response.running)

    def read_partials(self, response: pb.MultiplexResponse) -> Rows | None:
        return _read_columns(response.running) if response.HasField("running") else None

    def write_stream_partial(self, partial: Columns, response: Any) -> None:
        for verdict in zip(*partial.fields, strict=True):  # there is one at most
            _write_one(verdict, response.running)


def _write_one(verdict: tuple[Any, ...], message: pb.Verdict) -> None:
    message.label, message.score, message.start, message.end, probabilities, nodes = verdict
    message.probabilities.update(probabilities)
    if nodes:
        tokens.write_columns(Columns.of(Token, [nodes]), message.nodes)


def _write_columns(columns: Columns, message: pb.VerdictColumns) -> None:
    *scalars, probabilities, nodes = columns.fields
    message.counts.extend(columns.counts)
    for field, values in zip(_scalars(message), scalars, strict=True):
        field.extend(values)
    if any(nodes):
        tokens.write_columns(Columns.of(Token, nodes), message.nodes)
    if probabilities:
        message.classes.extend(probabilities[0])
        message.probabilities.extend(list(chain.from_iterable(map(dict.values, probabilities))))


def _read_columns(message: pb.VerdictColumns) -> Rows:
    scalars, count = [field[:] for field in _scalars(message)], len(message.label)
    classes, values = message.classes[:], iter(message.probabilities[:])
    probabilities = [dict(zip(classes, values, strict=False)) for _ in range(count)]
    nodes = list(map(tuple, tokens.read_columns(message.nodes))) or [()] * count
    return Columns(message.counts[:], [*scalars, probabilities, nodes], Verdict).rows()


CODEC = _VerdictCodec(
    VERDICTS, {pb.StreamTextResponse: "verdicts", pb.StreamSeriesResponse: "verdicts"}
)
