"""Decoding a stream's CTC posteriors into utterances: the beam search, restarted at endpoints."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter

from recurra.api.decoding import Decoding
from recurra.audio import ngram
from recurra.audio.codec import BLANK, STEP_S, SpeechCodec
from recurra.audio.ctc_search import START, Beam, PrefixBeamSearch, Units
from recurra.audio.framing import Segment
from recurra.audio.lexicon import Lexicon, Phrases
from recurra.audio.ngram import NgramModel
from recurra.audio.utterances import Clock, Step, build_utterance, is_too_long, text_of
from recurra.core.limits import MAX_BEAM
from recurra.kinds.utterances import Utterance
from recurra.runtime.loader import Loader
from recurra.tasks.transcribe.acoustic import AcousticOutput
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.tasks.transcribe.search import Search, Searches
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


_OPEN_UTTERANCE = TypeAdapter(OpenUtterance, config=ConfigDict(allow_inf_nan=False))


class LexiconSearch(Search[UtteranceDecoder]):
    """Searches the CTC posteriors of a model that was trained here, a stream at a time."""

    def __init__(self, loader: Loader, recipe: TranscribeRecipe, units: SpeechCodec) -> None:
        self._recipe, self._units, self._lookahead = recipe, units, recipe.lookahead
        self._lexicon = Lexicon(units.words, units)
        self._ngrams = NgramModel(loader.files[ngram.FILE], recipe.language_weight)

    def decoder(self, decoding: Decoding) -> UtteranceDecoder:
        return UtteranceDecoder(decoding, self._recipe, self._units, self._lexicon, self._ngrams)

    def decode(
        self, output: AcousticOutput, segments: list[Segment], searches: Searches[UtteranceDecoder]
    ) -> None:
        decoders, utterances, partials, finals = searches
        floors = [decoders[segment.stream].min_probability for segment in segments]
        for segment, (own, until) in zip(segments, self._split(output, floors), strict=True):
            at, decoder = segment.stream, decoders[segment.stream]
            if own or utterances[at]:
                end = None if segment.flushed else until
                current = decoder.decode(utterances[at], own, end, segment.clock, finals[at])
                utterances[at] = current
                if own or current is None:
                    partials[at] = decoder.partial_results(current)

    def parse(self, saved: object, decoder: UtteranceDecoder, steps: int) -> OpenUtterance:
        if not decoder.can_resume(utterance := _OPEN_UTTERANCE.validate_python(saved)):
            raise ValueError("the search cannot go on from this utterance")
        return utterance

    def _split(
        self, output: AcousticOutput, floors: list[float]
    ) -> Iterator[tuple[list[Posteriors], int]]:
        """Yield each segment's posteriors, and the number of the step that follows them.

        Only the units above the segment's floor are listed, and only the steps that have one.
        Steps are numbered by the audio that they are about, which is `lookahead` earlier.
        """
        probabilities = output.values
        if not math.isfinite(probabilities.sum()):
            raise FloatingPointError("the model's output is not finite")
        floor = np.array(floors, np.float32).repeat(output.counts)[:, None]
        rows, units = (probabilities[:, 1:] > floor).nonzero()
        units += 1
        by_row: dict[int, Units] = defaultdict(list)
        likely = zip(probabilities[rows, units].tolist(), map(chr, units.tolist()), strict=True)
        for row, unit in zip(rows.tolist(), likely, strict=True):
            by_row[row].append(unit)
        voiced, at, end = list(by_row), 0, 0
        blanks = probabilities[voiced, BLANK].tolist()
        found = list(zip(voiced, blanks, by_row.values(), strict=True))
        for first_step, count in zip(output.first_steps, output.counts, strict=True):
            shift, start, end = first_step - self._lookahead - end, at, end + count
            at = bisect_left(voiced, end, at)
            own = found[start:at]
            yield own and [(n + shift, b, u) for n, b, u in own if n + shift >= 0], end + shift
