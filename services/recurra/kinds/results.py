"""What a model answers, as callers see it and as columns for many streams at once."""

from typing import Any, NamedTuple

from recurra.kinds.columns import output_size
from recurra.kinds.passages import Passage
from recurra.kinds.tensors import Tensors
from recurra.kinds.tokens import Boundary, Span, Token, spans_in
from recurra.kinds.utterances import Utterance
from recurra.kinds.verdicts import Verdict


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


def standing_partial(last: list[Any], final: list[Any], new: list[Any] | None) -> list[Any]:
    """A stream's provisional tail after a reply, in which the guess may have been skipped."""
    if new is not None:
        return new
    return [] if final else last
