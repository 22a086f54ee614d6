"""Labelled tokens, and the entities that their labels mark."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from recurra.kinds.base import Overlap, Progress, ResultKind
from recurra.kinds.entities import OUTSIDE, find_entities
from recurra.kinds.objects import JsonObject, rounded


class Boundary(IntEnum):
    """What lies between a token and the one before it."""

    NONE = 0
    SENTENCE = 1
    FORCED = 2  # the sentence was too long for the model, and was split here


BOUNDARY_NAMES = {boundary.value: boundary.name.lower() for boundary in Boundary}


class Token(NamedTuple):
    """A word of the input, with its label and that label's probability as `score`."""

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


def spans_in(tokens: Sequence[Token]) -> list[Span]:
    """Return the entities that the tokens' labels mark."""
    spans = []
    for first, last, label in find_entities([token.label for token in tokens]):
        inside = tokens[first:last]
        gaps = ["", *(" " * (a.end < b.start) for a, b in pairwise(inside))]
        text = "".join([gap + token.text for gap, token in zip(gaps, inside, strict=True)])
        score = min([token.score for token in inside])
        spans.append(Span(text, inside[0].start, inside[-1].end, label, score))
    return spans


def token_objects(tokens: Iterable[tuple[str, int, int, str, float, int]]) -> list[JsonObject]:
    """Return tokens, or plain tuples of their fields, as JSON objects."""
    return [
        {
            "text": text,
            "start": start,
            "end": end,
            "label": label,
            "score": round(score, 4),
            "boundary": BOUNDARY_NAMES[boundary],
        }
        for text, start, end, label, score, boundary in tokens
    ]


class _TokenKind(ResultKind[Token]):
    def progress_after(self, progress: Progress, finals: Sequence[Token]) -> Progress:
        return Progress(text_end=finals[-1].end)

    def trim(self, finals: list[Token], overlap: Overlap) -> list[Token]:
        if overlap.progress is None:
            return super().trim(finals, overlap)
        end = overlap.progress.text_end
        overlap.passed = finals[-1].end >= end
        kept = [token for token in finals if token.end > end]
        if kept and kept[0].start < end:  # the last replica split this word
            text = kept[0].text[end - kept[0].start :]
            kept[0] = kept[0]._replace(text=text, start=end, boundary=Boundary.NONE)
        return kept

    def as_object(self, items: Sequence[Token], labels: Sequence[str]) -> JsonObject:
        spans = {"spans": list(map(rounded, spans_in(items)))} if OUTSIDE in labels else {}
        return {"tokens": token_objects(items), **spans}

    def stream_objects(
        self, items: Sequence[Token], labels: Sequence[str], final: bool
    ) -> list[JsonObject]:
        return [self.as_object(items, labels)] if items else []

    def as_text(self, items: Sequence[Token]) -> str:
        return " ".join([f"{token.text}/{token.label}" for token in items])

    def as_running_text(self, finals: Sequence[Token], started: bool) -> str:
        """Start a new line for each sentence."""
        text = "".join([("\n" if t.boundary else " ") + f"{t.text}/{t.label}" for t in finals])
        return text if started else text[1:]


TOKENS = _TokenKind("tokens", Token)
