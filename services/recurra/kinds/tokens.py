"""Labelled tokens, and the entities that their labels mark."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from recurra.kinds.base import ResultKind
from recurra.kinds.entities import find_entities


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


def spans_in(tokens: Sequence[Token]) -> list[Span]:
    spans = []
    for first, last, label in find_entities([token.label for token in tokens]):
        inside = tokens[first:last]
        gaps = ["", *(" " * (a.end < b.start) for a, b in pairwise(inside))]
        text = "".join([gap + token.text for gap, token in zip(gaps, inside, strict=True)])
        score = min([token.score for token in inside])
        spans.append(Span(text, inside[0].start, inside[-1].end, label, score))
    return spans


TOKENS = ResultKind("tokens", Token)
