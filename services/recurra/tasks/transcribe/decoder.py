"""Decoding a stream's CTC posteriors into utterances: the beam search, restarted at endpoints."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

from pydantic import Field

from recurra.api.decoding import Decoding
from recurra.audio.codec import STEP_S, SpeechCodec
from recurra.audio.ctc_search import START, Beam, PrefixBeamSearch, Units
from recurra.audio.lexicon import Lexicon, Phrases
from recurra.audio.ngram import NgramModel
from recurra.audio.utterances import Clock, Step, build_utterance, is_too_long, text_of
from recurra.core.limits import MAX_BEAM
from recurra.kinds.utterances import Utterance
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.text.spacing import words_of

DEFAULT_BOOST = 2.0
_MIN_PROBABILITY, _MIN_PROBABILITY_IF_BIASED = 2e-3, 1e-4  # a less likely unit is not tried
_MAX_UNITS = 8  # tried at one step
_SILENT = 0.9  # a step whose blank is at least this likely counts towards a pause

Posteriors = tuple[int, float, Units]  # a step's number, its blank's probability, its likely units


class OpenUtterance(NamedTuple):
    """The search's state between two endpoints. Checkpoints store the fields in this order."""

    beam: Annotated[Beam, Field(min_length=1, max_length=MAX_BEAM)]
    log_scale: Annotated[float, Field(le=1, ge=-1e6)]  # of the beam's probabilities
    first_step: Step
    last_step: Step  # the last that was searched
    voiced_step: Step  # the last that was not silent


class UtteranceDecoder:
    """Searches and endpoints under one set of options. Streams with those options share it."""

    def __init__(
        self,
        decoding: Decoding,
        recipe: TranscribeRecipe,
        codec: SpeechCodec,
        lexicon: Lexicon,
        ngrams: NgramModel,
    ) -> None:
        decoding.only("a speech model", "beam", "alternatives", "phrases", "boost", "vocabulary")
        boosted = None
        if decoding.vocabulary:
            lexicon = Lexicon(words_of(" ".join(decoding.vocabulary)), codec)
        if phrases := list(filter(None, map(words_of, decoding.phrases))):
            lexicon = Lexicon((word for words in phrases for word in words), codec, lexicon)
            boosted = Phrases(phrases, decoding.boost or DEFAULT_BOOST, codec)
        biased = phrases or decoding.vocabulary
        self.min_probability = _MIN_PROBABILITY_IF_BIASED if biased else _MIN_PROBABILITY
        width = decoding.width(recipe.beam)
        self._search = PrefixBeamSearch(lexicon, ngrams, boosted, codec.word_starts, width)
        self._alternatives, self._pause = decoding.alternatives, round(recipe.pause_s / STEP_S)

    def decode(
        self,
        current: OpenUtterance | None,
        posteriors: Iterable[Posteriors],
        until: int | None,
        clock: Clock,
        finals: list[Utterance],
    ) -> OpenUtterance | None:
        """Search more steps, append each utterance that ends to `finals`, and return the open one.

        `posteriors` covers the steps before `until`, which is None at a flush.
        """
        for step, blank, units in posteriors:
            if len(units) > 1:
                units = sorted(units, reverse=True)[:_MAX_UNITS]
            if current:
                silent = step - current.voiced_step
                if silent > self._pause or is_too_long(step - current.first_step, silent):
                    finals += self._end(current, clock, step, forced=silent <= self._pause)
                    current = None
            beam, log_scale, first, last, voiced = current or (START, 0.0, step, step, step)
            beam, change = self._search.advance(beam, step, step > last + 1, blank, units)
            voiced = step if blank < _SILENT else voiced
            current = OpenUtterance(beam, log_scale + change, first, step, voiced)
        if current and (until is None or until - current.voiced_step > self._pause):
            finals += self._end(current, clock, current.voiced_step + self._pause, forced=False)
            return None
        return current

    def partial_results(self, current: OpenUtterance | None) -> tuple[Utterance, ...]:
        """Return the best text so far as a partial result, or nothing if there is no text."""
        text = text_of(self._search.best_words(current.beam)) if current else ""
        return (Utterance(text),) if text else ()

    def can_resume(self, current: OpenUtterance) -> bool:
        """Return whether the search could go on from an utterance read from a checkpoint."""
        return all(
            self._search.lexicon.allows(one.open_word.text) and one.p_blank + one.p_unit > 1e-200
            for one in current.beam
        )

    def _end(
        self, current: OpenUtterance, clock: Clock, step: int, forced: bool
    ) -> list[Utterance]:
        """End the utterance by `step`, and return its final result unless it has no words."""
        n_best = self._search.n_best(current.beam, current.log_scale)
        if not n_best[0].words:
            return []
        step = min(step, current.voiced_step + self._pause)
        return [build_utterance(n_best, clock, step, self._alternatives, forced=forced)]
