"""From the network's steps to utterances: where each ends, and its words' times."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, NamedTuple

from pydantic import Field

from recurra.api.decoding import Decoding
from recurra.audio.codec import STEP_S, SpeechCodec
from recurra.audio.ctc_search import (
    MAX_UTTERANCE_STEPS,
    START,
    Hypothesis,
    PrefixBeamSearch,
    Step,
    WordHypothesis,
)
from recurra.audio.lexicon import Lexicon, Phrases
from recurra.audio.ngram import NgramModel
from recurra.core.limits import MAX_BEAM
from recurra.kinds.passages import Alternative
from recurra.kinds.utterances import Utterance, Word
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.text.spacing import joined, words_of

DEFAULT_BOOST = 2.0
_LIKELY, _LIKELY_IF_BOOSTED = 2e-3, 1e-4  # a unit with less probability is not tried
_MOST_UNITS = 8
_SILENT = 0.9  # the blank's probability at a step that counts towards a pause
# An utterance this long ends at the next breath, since one at the limit ends wherever it is.
_LONG_STEPS, _BREATH_STEPS = 500, 8
# CTC marks a unit with a spike. A word is taken to reach this far around its spikes.
_STEPS_BEFORE, _STEPS_AFTER = 2, 4

# A step, its blank's probability, and its likely units with theirs.
Posteriors = tuple[int, float, list[tuple[float, str]]]


class OpenUtterance(NamedTuple):
    """An utterance that has not ended."""

    beam: Annotated[tuple[Hypothesis, ...], Field(min_length=1, max_length=MAX_BEAM)]
    log_scale: Annotated[float, Field(le=1, ge=-1e6)]
    first: Step
    last: Step  # the last that was searched
    voiced: Step  # the last that was not silent


class Clock(NamedTuple):
    """Where steps lie in the stream."""

    origin_s: float
    step_s: float
    heard_s: float  # how much audio has come


class UtteranceDecoder:
    """One way of decoding, shared by the streams that ask for it."""

    def __init__(
        self,
        decoding: Decoding,
        recipe: TranscribeRecipe,
        codec: SpeechCodec,
        trained: Lexicon,
        language: NgramModel,
    ) -> None:
        decoding.only("a speech model", "beam", "alternatives", "phrases", "boost", "vocabulary")
        lexicon, favoured = trained, None
        if decoding.vocabulary:
            lexicon = Lexicon(words_of(" ".join(decoding.vocabulary)), codec)
        if phrases := list(filter(None, map(words_of, decoding.phrases))):
            lexicon = Lexicon((word for words in phrases for word in words), codec, lexicon)
            favoured = Phrases(phrases, decoding.boost or DEFAULT_BOOST, codec)
        self.likely = _LIKELY_IF_BOOSTED if phrases or decoding.vocabulary else _LIKELY
        self._searcher = PrefixBeamSearch(
            lexicon, language, favoured, codec.word_starts, decoding.width(recipe.beam)
        )
        self._alternatives, self._pause = decoding.alternatives, round(recipe.pause_s / STEP_S)

    def listen(
        self,
        current: OpenUtterance | None,
        sounds: Iterable[Posteriors],
        until: int | None,
        clock: Clock,
        finals: list[Utterance],
    ) -> OpenUtterance | None:
        """Take the sounds of the steps before `until`, or None for all that there will be."""
        for step, blank, units in sounds:
            if len(units) > 1:
                units = sorted(units, reverse=True)[:_MOST_UNITS]
            if current:
                length, quiet = step - current.first, step - current.voiced
                forced = length >= (_LONG_STEPS if quiet > _BREATH_STEPS else MAX_UTTERANCE_STEPS)
                if quiet > self._pause or forced:
                    finals += self._end(current, clock, step, forced=quiet <= self._pause)
                    current = None
            beam, log_scale, first, last, voiced = current or (START, 0.0, step, step, step)
            beam, change = self._searcher.advance(beam, step, step > last + 1, blank, units)
            current = OpenUtterance(
                beam, log_scale + change, first, step, step if blank < _SILENT else voiced
            )
        if current and (until is None or until - current.voiced > self._pause):
            finals += self._end(current, clock, current.voiced + self._pause, forced=False)
            return None
        return current

    def partial_results(self, current: OpenUtterance) -> str:
        return joined([word[0] for word in self._searcher.best_words(current.beam)])

    def could_hold(self, current: OpenUtterance) -> bool:
        allows = self._searcher.lexicon.allows
        return all(allows(one[4][0]) and one[1] + one[2] > 1e-200 for one in current.beam)

    def _end(
        self, current: OpenUtterance, clock: Clock, limit: int, *, forced: bool
    ) -> list[Utterance]:
        endings = self._searcher.end(current.beam, current.log_scale)
        if not endings[0].words:
            return []
        words = tuple(_timed(endings[0].words, clock, min(limit, current.voiced + self._pause)))
        listed = [
            Alternative(joined([word[0] for word in one.words]), one.probability)
            for one in endings[: self._alternatives]
        ]
        text, times = joined([word.text for word in words]), (words[0].start_s, words[-1].end_s)
        return [Utterance(text, *times, endings[0].probability, forced, words, tuple(listed))]


def _timed(heard: tuple[WordHypothesis, ...], clock: Clock, limit: int) -> Iterable[Word]:
    def seconds(step: int) -> float:
        return round(min(clock.origin_s + max(0, step) * clock.step_s, clock.heard_s), 3)

    starts = [heard[0][1] - _STEPS_BEFORE]
    starts += [max(b[1] - _STEPS_BEFORE, a[1]) for a, b in pairwise(heard)]
    ends = [*starts[1:], limit - _STEPS_BEFORE]
    for (text, _, last, confidence), start, end in zip(heard, starts, ends, strict=True):
        yield Word(
            text, seconds(start), seconds(max(start, min(last + _STEPS_AFTER, end))), confidence
        )
