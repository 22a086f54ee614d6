"""The class of a whole input."""

from collections.abc import Mapping
from typing import NamedTuple

from recurra.kinds.base import ResultKind
from recurra.kinds.tokens import Token


class Verdict(NamedTuple):
    """The class of a text: all that came between two flushes."""

    label: str
    score: float  # its probability
    start: int
    end: int
    probabilities: Mapping[str, float]  # of every class
    nodes: tuple[Token, ...] = ()  # of a tree, each before its children; only a leaf has text


VERDICTS = ResultKind("verdicts", Verdict)
