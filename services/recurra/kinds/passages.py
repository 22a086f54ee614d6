"""Text that a model writes."""

from typing import NamedTuple

from recurra.kinds.base import ResultKind
from recurra.kinds.tokens import Token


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


PASSAGES = ResultKind("passages", Passage)
