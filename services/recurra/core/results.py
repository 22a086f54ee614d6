"""What a model answers, as callers see it and as columns for many streams at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate, pairwise, repeat
from typing import Any, NamedTuple


class Boundary(IntEnum):
    """What lies between a token and the one before it."""

    NONE = 0
    SENTENCE = 1
    FORCED = 2  # the sentence was too long for the model, and was split here


class Token(NamedTuple):
    text: str
    start: int  # in code points from the start of the input
    end: int
    label: str
    score: float
    boundary: int  # a Boundary


class Result(NamedTuple):
    """The answer to one whole input."""

    tokens: list[Token]


class Update(NamedTuple):
    """A stream's news."""

    final: list[Token]  # these follow the earlier finals, and never change
    provisional: list[Token]  # the whole current guess at what follows the finals


class Columns(NamedTuple):
    """The tokens of many streams: how many each has, and a list for each field of `Token`."""

    counts: list[int]
    fields: Sequence[list[Any]]

    def split(self, sizes: Sequence[int]) -> Iterator["Columns"]:
        """The columns of consecutive groups of streams, `sizes` streams in each."""
        if len(sizes) == 1:
            yield self
            return
        edges = [0, *accumulate(self.counts)]
        for first, last in pairwise([0, *accumulate(sizes)]):
            part = slice(edges[first], edges[last])
            yield Columns(self.counts[first:last], [column[part] for column in self.fields])

    def rows(self) -> list[list[Token]]:
        """Each stream's tokens."""
        tokens = make_tokens(zip(*self.fields, strict=True))
        return [tokens[a:b] for a, b in pairwise([0, *accumulate(self.counts)])]


def make_tokens(values: Iterable[tuple[Any, ...]]) -> list[Token]:
    # Token(*value) would cost a Python call a token.
    return list(map(tuple.__new__, repeat(Token), values))


def standing_guess(last: list[Token], final: list[Token], new: list[Token] | None) -> list[Token]:
    """A stream's provisional tail after a reply, in which the guess may have been skipped."""
    if new is not None:
        return new
    return [] if final else last


@dataclass(frozen=True)
class ModelInfo:
    name: str
    version: int = 0
    task: str = ""
    scores: Mapping[str, float] = field(default_factory=dict)
    recipe: Mapping[str, Any] = field(default_factory=dict)
    credit: str = ""
    license: str = ""
    # These three are known once the model is loaded.
    device: str = ""
    precision: str = ""
    labels: Sequence[str] = ()
    problem: str = ""  # why a listed model cannot be served, if it cannot

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.version}"
