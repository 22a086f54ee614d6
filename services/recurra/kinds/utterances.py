"""Transcribed speech."""

from collections.abc import Sequence
from typing import NamedTuple

from recurra.kinds.base import Overlap, Progress, ResultKind
from recurra.kinds.objects import JsonObject, rounded
from recurra.kinds.passages import Alternative


class Word(NamedTuple):
    """A recognised word, with its times."""

    text: str
    start_s: float  # from the start of the audio
    end_s: float
    confidence: float  # the least probability among its characters


class Utterance(NamedTuple):
    """What was said between two pauses. A partial result has only its text."""

    text: str
    start_s: float = 0.0
    end_s: float = 0.0
    confidence: float = 0.0  # the probability of exactly this text
    forced: bool = False  # it reached the limit on length, and ended with no pause
    words: tuple[Word, ...] = ()
    alternatives: tuple[Alternative, ...] = ()  # best first, each with its probability


class _UtteranceKind(ResultKind[Utterance]):
    previews_partials = True

    def progress_after(self, progress: Progress, finals: Sequence[Utterance]) -> Progress:
        return Progress(audio_end_s=finals[-1].end_s)

    def trim(self, finals: list[Utterance], overlap: Overlap) -> list[Utterance]:
        if overlap.progress is None:
            return super().trim(finals, overlap)
        end_s, kept = overlap.progress.audio_end_s, []
        for utterance in finals:
            if overlap.passed:
                kept.append(utterance)
                continue
            overlap.size -= 1  # the count tells apart utterances that end at the same instant
            is_last = utterance.end_s == end_s and overlap.size <= 0
            overlap.passed = is_last or utterance.end_s > end_s
            words = tuple(w for w in utterance.words if (w.start_s + w.end_s) / 2 > end_s)
            if words == utterance.words:
                kept.append(utterance)
            elif words:  # the last replica heard a pause in this one
                text = (" " if " " in utterance.text else "").join([word.text for word in words])
                start_s = words[0].start_s
                kept.append(
                    utterance._replace(text=text, start_s=start_s, words=words, alternatives=())
                )
        return kept

    def text(self, items: Sequence[Utterance]) -> str:
        return " ".join([utterance.text for utterance in items])

    as_text = text

    def score(self, items: Sequence[Utterance]) -> float:
        return sum([utterance.confidence for utterance in items]) / len(items)

    def as_object(self, items: Sequence[Utterance], labels: Sequence[str]) -> JsonObject:
        score = round(self.score(items), 4) if items else None
        return {"text": self.text(items), "score": score, "utterances": list(map(rounded, items))}

    def stream_objects(
        self, items: Sequence[Utterance], labels: Sequence[str], final: bool
    ) -> list[JsonObject]:
        if not items:
            return []
        return [self.as_object(items, ()) if final else {"text": self.text(items), "score": None}]


UTTERANCES = _UtteranceKind("utterances", Utterance)
