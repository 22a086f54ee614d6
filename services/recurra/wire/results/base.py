"""The base class that converts one kind of result to and from protobuf."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from recurra.kinds.base import ResultKind
from recurra.kinds.columns import Columns
from recurra.v1 import inference_pb2 as pb

Rows = list[list[Any]]
"""A list of result items for each stream."""


class ResultCodec(ABC):
    """Converts one kind of result to and from the protobuf of every call.

    By default the protocol has the kind's name in three places: a repeated field of `Result`; a
    field of `MultiplexResponse`; and, beside `counts`, the repeated field of that field's message.
    """

    def __init__(
        self,
        kind: ResultKind[Any],
        stream_fields: Mapping[type, str] | None = None,
        multiplex_field: str = "",
    ) -> None:
        self.kind, self.multiplex_field = kind, multiplex_field or kind.name
        self.stream_fields = stream_fields or {}
        """The field that holds the finals, by the response type of each one-stream call."""

    @abstractmethod
    def write(self, items: Iterable[Any], field: Any) -> None:
        """Append items, or plain tuples of their fields, to a repeated field."""

    @abstractmethod
    def read(self, field: Iterable[Any]) -> list[Any]:
        """Read the items of a repeated field."""

    def write_finals(self, final: Columns, response: pb.MultiplexResponse) -> None:
        """Write the finals of many streams."""
        message = getattr(response, self.multiplex_field)
        message.counts.extend(final.counts)
        self.write(zip(*final.fields, strict=True), getattr(message, self.kind.name))

    def read_finals(self, response: pb.MultiplexResponse) -> Rows:
        """Read the finals of each of the response's streams."""
        message = getattr(response, self.multiplex_field)
        return by_stream(self.read(getattr(message, self.kind.name)), message.counts)

    def write_partials(self, partials: Columns, response: pb.MultiplexResponse) -> None:
        """Write the partial results of many streams, if this kind has any."""
        raise NotImplementedError

    def read_partials(self, response: pb.MultiplexResponse) -> Rows | None:
        """Read each stream's partial result, or return None if the server made none."""
        return None

    def write_stream_partial(self, partial: Columns, response: Any) -> None:
        """Write a partial result into the response of a one-stream call, if this kind has any."""
        raise NotImplementedError


def by_stream(items: list[Any], counts: Iterable[int]) -> Rows:
    """Cut items that lie end to end into a list for each stream."""
    source = iter(items)
    return [list(islice(source, count)) if count else [] for count in counts]
