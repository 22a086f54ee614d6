"""Transcribed speech."""

from typing import NamedTuple

from recurra.kinds.base import ResultKind
from recurra.kinds.passages import Alternative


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


UTTERANCES = ResultKind("utterances", Utterance)
