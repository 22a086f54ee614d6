"""What a model answers, as callers see it and as columns for many streams at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate, chain, pairwise, repeat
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


class Alternative(NamedTuple):
    text: str
    score: float


class Passage(NamedTuple):
    """Text that a model wrote for one source sentence, or the next stretch of that text."""

    text: str  # a sentence's first starts with the space or line breaks that go before it
    start: int  # of the source sentence
    end: int
    boundary: int  # a Boundary; NONE where it continues the passage before
    done: bool = False  # the sentence ends here, and the fields below are set
    score: float = 0.0  # log-probability, normalised for length
    cut_short: bool = False  # it reached the limit on length
    alternatives: tuple[Alternative, ...] = ()  # whole sentences, best first


class Word(NamedTuple):
    text: str
    start_s: float  # from the start of the audio
    end_s: float
    confidence: float  # the least probability among its letters


class Utterance(NamedTuple):
    """What was said between two pauses. A provisional one has only its text."""

    text: str
    start_s: float = 0.0
    end_s: float = 0.0
    confidence: float = 0.0  # the probability of exactly this text
    forced: bool = False  # it reached the limit on length, and ended with no pause
    words: tuple[Word, ...] = ()
    alternatives: tuple[Alternative, ...] = ()  # best first, each with its probability


class Result(NamedTuple):
    """The answer to one whole input. A model fills one of these lists."""

    tokens: list[Token]
    passages: list[Passage]
    utterances: list[Utterance]

    @classmethod
    def of(cls, items: list[Any]) -> "Result":
        kind = type(items[0]) if items else Token
        if kind is Token:
            return cls(items, [], [])
        return cls([], items, []) if kind is Passage else cls([], [], items)

    @property
    def items(self) -> list[Any]:
        return self.tokens or self.passages or self.utterances

    @property
    def text(self) -> str:
        if self.utterances:
            return " ".join([utterance.text for utterance in self.utterances])
        return "".join([passage.text for passage in self.passages])

    @property
    def score(self) -> float:
        """The mean of the passages' scores, or of the utterances' confidences."""
        scores = [p.score for p in self.passages] or [u.confidence for u in self.utterances]
        return sum(scores) / max(1, len(scores))


class Update(NamedTuple):
    """A stream's news, as tokens, passages or utterances."""

    final: list[Any]  # these follow the earlier finals, and never change
    provisional: list[Any]  # the whole current guess at what follows the finals

    @property
    def text(self) -> str:
        """What the finals add to the output."""
        return Result.of(self.final).text


class Columns(NamedTuple):
    """The items of many streams: how many each has, and a list for each field of `kind`."""

    counts: list[int]
    fields: Sequence[Sequence[Any]]
    kind: type[tuple[Any, ...]] = Token

    @classmethod
    def of(cls, kind: type[tuple[Any, ...]], rows: Sequence[Sequence[Any]]) -> "Columns":
        return cls(list(map(len, rows)), list(zip(*chain.from_iterable(rows), strict=True)), kind)

    def split(self, sizes: Sequence[int]) -> Iterator["Columns"]:
        """The columns of consecutive groups of streams, `sizes` streams in each."""
        if len(sizes) == 1:
            yield self
            return
        edges = [0, *accumulate(self.counts)]
        for first, last in pairwise([0, *accumulate(sizes)]):
            part = slice(edges[first], edges[last])
            yield Columns(
                self.counts[first:last], [column[part] for column in self.fields], self.kind
            )

    def sizes(self) -> list[int]:
        """The `output_size` of each stream's items."""
        return list(map(output_size, self.rows())) if self.kind is Passage else self.counts

    def rows(self) -> list[list[Any]]:
        """Each stream's items."""
        items = make_all(self.kind, zip(*self.fields, strict=True))
        return [items[a:b] for a, b in pairwise([0, *accumulate(self.counts)])]


def make_all(kind: type[tuple[Any, ...]], values: Iterable[tuple[Any, ...]]) -> list[Any]:
    # kind(*value) would cost a Python call an item.
    return list(map(tuple.__new__, repeat(kind), values))


def output_size(finals: Sequence[Any]) -> int:
    """How a resumed stream counts what it has delivered. A translation may come in other stretches
    the second time, so it counts code points, and 1 for the end of each sentence."""
    if finals and type(finals[0]) is Passage:
        return sum([len(passage.text) + passage.done for passage in finals])
    return len(finals)


def without_first(finals: list[Any], size: int) -> list[Any]:
    if not finals or type(finals[0]) is not Passage:
        return finals[size:]
    for index, passage in enumerate(finals):
        if not size:
            return finals[index:]
        if size < output_size([passage]):
            rest = passage._replace(text=passage.text[size:], boundary=Boundary.NONE)
            return [rest, *finals[index + 1 :]]
        size -= output_size([passage])
    return []


def standing_guess(last: list[Any], final: list[Any], new: list[Any] | None) -> list[Any]:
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
