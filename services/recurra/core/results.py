"""What a model answers, as callers see it and as columns for many streams at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple

from recurra.core.entities import find_entities
from recurra.core.tensors import Tensors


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


class Span(NamedTuple):
    """An entity: the tokens of one name."""

    text: str  # with one space wherever the input had any
    start: int
    end: int
    label: str  # its type
    score: float  # the least among its tokens


class Verdict(NamedTuple):
    """The class of a text: all that came between two flushes."""

    label: str
    score: float  # its probability
    start: int
    end: int
    probabilities: Mapping[str, float]  # of every class
    nodes: tuple[Token, ...] = ()  # of a tree, each before its children; only a leaf has text


class Alternative(NamedTuple):
    text: str
    score: float


class Passage(NamedTuple):
    """Text that a model wrote for one source sentence or prompt, or the next stretch of that text.
    Or a line that a language model scored."""

    text: str  # a sentence's first starts with the space or line breaks that go before it
    start: int  # of the source sentence
    end: int
    boundary: int  # a Boundary; NONE where it continues the passage before
    done: bool = False  # the sentence ends here, and the fields below are set
    score: float = 0.0  # log-probability; a translator normalises it for length
    cut_short: bool = False  # it reached the limit on length
    alternatives: tuple[Alternative, ...] = ()  # whole sentences, best first
    tokens: tuple[Token, ...] = ()  # of a scored line, each with its own log-probability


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
    verdicts: list[Verdict]
    tensors: list[Tensors]

    @classmethod
    def of(cls, items: list[Any]) -> "Result":
        kind = type(items[0]) if items else Token
        lists: list[Any] = [[], [], [], [], []]
        lists[_PLACES[kind]] = items
        return tuple.__new__(cls, lists)

    @property
    def items(self) -> list[Any]:
        return self.tokens or self.passages or self.utterances or self.verdicts or self.tensors

    def arrays(self) -> dict[str, Any]:
        """The last tensors, as NumPy arrays."""
        return self.tensors[-1].arrays() if self.tensors else {}

    @property
    def spans(self) -> list[Span]:
        """The entities that the tokens' labels mark."""
        return spans_in(self.tokens)

    @property
    def label(self) -> str | None:
        """The class, or None if the text had no words."""
        return self.verdicts[-1].label if self.verdicts else None

    @property
    def text(self) -> str:
        if self.utterances:
            return " ".join([utterance.text for utterance in self.utterances])
        return "".join([passage.text for passage in self.passages])

    @property
    def score(self) -> float:
        """The class's probability, the scored lines' total, or else the mean of the passages'
        scores or of the utterances' confidences."""
        if self.verdicts:
            return self.verdicts[-1].score
        if self.passages and self.passages[0].tokens:
            return sum([passage.score for passage in self.passages])
        scores = [p.score for p in self.passages] or [u.confidence for u in self.utterances]
        return sum(scores) / max(1, len(scores))


_PLACES = {Token: 0, Passage: 1, Utterance: 2, Verdict: 3, Tensors: 4}  # in a Result


class Update(NamedTuple):
    """A stream's news, as tokens, passages, utterances, verdicts or tensors."""

    final: list[Any]  # these follow the earlier finals, and never change
    provisional: list[Any]  # the whole current guess at what follows the finals

    @property
    def text(self) -> str:
        """What the finals add to the output."""
        return Result.of(self.final).text

    @property
    def spans(self) -> list[Span]:
        """The entities among the finals. One update holds the whole of each."""
        return Result.of(self.final).spans


class Columns(NamedTuple):
    """The items of many streams: how many each has, and a list for each field of `kind`."""

    counts: list[int]
    fields: Sequence[Sequence[Any]]
    kind: type[tuple[Any, ...]] = Token

    @classmethod
    def of(cls, kind: Any, rows: Sequence[Sequence[Any]]) -> "Columns":
        fields: list[Any] = list(zip(*chain.from_iterable(rows), strict=True))
        return cls(list(map(len, rows)), fields or [()] * len(kind._fields), kind)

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


def spans_in(tokens: Sequence[Token]) -> list[Span]:
    spans = []
    for first, last, label in find_entities([token.label for token in tokens]):
        inside = tokens[first:last]
        gaps = ["", *(" " * (a.end < b.start) for a, b in pairwise(inside))]
        text = "".join([gap + token.text for gap, token in zip(gaps, inside, strict=True)])
        score = min([token.score for token in inside])
        spans.append(Span(text, inside[0].start, inside[-1].end, label, score))
    return spans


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


class Progress(NamedTuple):
    """How far a client's finals have come, in terms that hold at any precision."""

    text_end: int = 0  # the `end` of its last token
    audio_end_s: float = 0.0  # the `end_s` of its last utterance
    passages_done: int = 0  # how many passages that are `done` have come since its checkpoint
    unfinished_text: str = ""  # of the passages since the last that was `done`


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
