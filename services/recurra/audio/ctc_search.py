"""CTC prefix beam search over one utterance, with a lexicon, an n-gram model and phrase boosting.

The search sees only posteriors, and only for the steps at which some unit is likely. Any other
step counts as a certain blank, so silence costs nothing. Units and spellings are as in `codec.py`.

Checkpoints store the fields of `Hypothesis` and `Bias` in order.
"""

import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Annotated, NamedTuple

from pydantic import Field

from recurra.audio.lexicon import Lexicon, Phrases
from recurra.audio.ngram import BOUNDARY, NgramModel
from recurra.audio.utterances import MAX_UTTERANCE_STEPS, Transcript, Weight, WordHypothesis

_BEAM_RANGE = math.log(1e-4)  # how far behind the best a hypothesis may fall
_MISSING_UNIT = 1e-3  # the probability that the model missed a unit at the end of a word
_MAX_MISSING = 4  # further missing units cost nothing more

# A step builds dozens of named tuples. This takes 108 ns for one, and the constructor 178 ns.
_new = tuple.__new__

_Spelling = Annotated[str, Field(max_length=MAX_UTTERANCE_STEPS)]
Units = list[tuple[float, str]]  # a step's likely units, each after its probability


class Bias(NamedTuple):
    """What the n-gram model and phrase boosting add to a hypothesis's log probability."""

    phrase_prefix: _Spelling  # the start of a boosted phrase that the hypothesis ends with
    score: Annotated[float, Field(ge=-1e6, le=1e6)]  # for its complete words and phrases
    provisional: Weight  # for `phrase_prefix`; withdrawn unless the phrase is completed


class Hypothesis(NamedTuple):
    """A prefix, with the summed probability of its alignments relative to the beam's scale."""

    spelling: _Spelling
    p_blank: Weight  # of the alignments that end in a blank
    p_unit: Weight  # of those that end in its last unit
    words: Annotated[tuple[WordHypothesis, ...], Field(max_length=MAX_UTTERANCE_STEPS)]
    open_word: WordHypothesis  # follows `words`; its text is still a spelling
    bias: Bias


@dataclass(slots=True)
class _Candidate:
    """A hypothesis for the next beam, while its alignments are being summed."""

    p_blank: float
    p_unit: float
    words: tuple[WordHypothesis, ...]
    open_word: WordHypothesis
    bias: Bias


Beam = tuple[Hypothesis, ...]  # best first
START: Beam = (Hypothesis("", 1.0, 0.0, (), WordHypothesis("", 0, 0, 1.0), Bias("", 0.0, 0.0)),)


@dataclass(frozen=True, slots=True)
class PrefixBeamSearch:
    """The search's settings. Beams are immutable values that the caller keeps."""

    lexicon: Lexicon
    ngrams: NgramModel
    phrases: Phrases | None
    word_starts: frozenset[str]  # the units that begin a word
    width: int

    def advance(
        self, beam: Beam, step: int, after_blank: bool, blank: float, units: Units
    ) -> tuple[Beam, float]:
        """Extend the beam by one step. Return it, and the log of the factor it was divided by.

        `blank` is the blank's probability, and `units` are sorted best first. `after_blank` says
        that steps were skipped since the last call.
        """
        allows, phrases, word_starts = self.lexicon.allows, self.phrases, self.word_starts
        blank = max(blank, 1e-12)  # so that some hypothesis always survives
        candidates = {
            spelling: _Candidate((p_blank + p_unit) * blank, 0.0, words, word, bias)
            for spelling, p_blank, p_unit, words, word, bias in beam
        }
        # Extensions far behind the best so far are skipped, unless a boost might lift them.
        ratio = 0.0 if phrases else math.exp(_BEAM_RANGE)
        floor = (beam[0].p_blank + beam[0].p_unit) * blank * ratio
        for spelling, p_blank, p_unit, words, word, bias in beam:
            closed = None
            if after_blank:
                p_blank, p_unit = p_blank + p_unit, 0.0
            for probability, unit in units:
                if unit == spelling[-1:]:  # a repeat is a new unit only after a blank
                    candidates[spelling].p_unit += p_unit * probability
                    mass = p_blank * probability
                else:
                    mass = (p_blank + p_unit) * probability
                if mass <= floor:
                    continue
                new_words, text, first, confidence = words, unit, step, probability
                if unit not in word_starts:
                    text, first = word.text + unit, word.first_step
                    confidence = min(word.confidence, probability)
                elif word.text:
                    penalty, last_word = closed = closed or self._close(word)
                    new_words, mass = (*words, last_word), mass * penalty
                if mass <= floor or not allows(text):
                    continue
                if mass * ratio > floor:
                    floor = mass * ratio
                open_word = _new(WordHypothesis, (text, first, step, confidence))
                if known := candidates.get(spelling + unit):
                    if mass > known.p_blank + known.p_unit:  # times follow the likeliest alignment
                        known.words, known.open_word = new_words, open_word
                    known.p_unit += mass
                    continue
                new_bias = bias
                if phrases or new_words is not words:
                    prefix, score, provisional = bias
                    if new_words is not words:
                        score += self._ngram_score(words, new_words[-1].text)
                    if phrases:
                        prefix, earned, provisional = phrases.follow(prefix, unit)
                        score += earned
                    new_bias = _new(Bias, (prefix, score, provisional))
                candidates[spelling + unit] = _Candidate(0.0, mass, new_words, open_word, new_bias)
        return self._prune(candidates)

    def _prune(self, candidates: dict[str, _Candidate]) -> tuple[Beam, float]:
        """Keep the best candidates, rescaled so that their probabilities cannot underflow."""
        ranked = [
            (math.log(total) + one.bias.score, spelling, one)
            for spelling, one in candidates.items()
            if (total := one.p_blank + one.p_unit)
        ]
        ranked.sort(key=itemgetter(0), reverse=True)
        if self.phrases:
            # The best without a provisional boost always stays, since the others may lose theirs.
            boosted = [(score + one.bias.provisional, key, one) for score, key, one in ranked[1:]]
            ranked[1:] = sorted(boosted, key=itemgetter(0), reverse=True)
        best_score, _, _ = ranked[0]
        cutoff = best_score + _BEAM_RANGE
        kept = [(key, one) for score, key, one in ranked[: self.width] if score >= cutoff]
        scale = max([one.p_blank + one.p_unit for _, one in kept])
        beam = [
            _new(Hypothesis, (s, c.p_blank / scale, c.p_unit / scale, c.words, c.open_word, c.bias))
            for s, c in kept
        ]
        return tuple(beam), math.log(scale)

    def best_words(self, beam: Beam) -> tuple[WordHypothesis, ...]:
        """Return the best hypothesis's words, with its open word completed from the lexicon."""
        best = beam[0]
        if not best.open_word.text:
            return best.words
        _, last_word = self._close(best.open_word)
        return (*best.words, last_word)

    def n_best(self, beam: Beam, log_scale: float) -> list[Transcript]:
        """End the search, and return its distinct transcripts, best first.

        The n-gram model and boosting affect their order, but not their probabilities.
        """
        found: dict[tuple[str, ...], tuple[float, tuple[WordHypothesis, ...], float]] = {}
        for one in beam:
            words, mass, score = one.words, one.p_blank + one.p_unit, one.bias.score
            if one.open_word.text:
                penalty, last_word = self._close(one.open_word)
                score += self._ngram_score(words, last_word.text)
                words, mass = (*words, last_word), mass * penalty
                score += self._ngram_score(words, BOUNDARY)
            if self.phrases:
                _, earned, _ = self.phrases.follow(one.bias.phrase_prefix, "")
                score += earned
            texts = tuple([word.text for word in words])
            earlier_mass, words, score = found.get(texts, (0.0, words, score))
            found[texts] = earlier_mass + mass, words, score
        scale = math.exp(log_scale)
        ranked = [
            (-math.log(mass or 1e-300) - score, Transcript(words, min(1.0, mass * scale)))
            for mass, words, score in found.values()
        ]
        return [transcript for _, transcript in sorted(ranked, key=itemgetter(0))]

    def _ngram_score(self, history: tuple[WordHypothesis, ...], word: str) -> float:
        far = history[-2].text if history[1:] else BOUNDARY
        return self.ngrams.score(far, history[-1].text if history else BOUNDARY, word)

    def _close(self, word: WordHypothesis) -> tuple[float, WordHypothesis]:
        """Complete an open word from the lexicon. Return the penalty for missing units, and it.

        If a partial word were a dead end, one missed letter could cost the rest of the utterance.
        """
        missing, text = self.lexicon.complete(word.text)
        confidence = _MISSING_UNIT if missing else word.confidence
        closed = _new(WordHypothesis, (text, word.first_step, word.last_step, confidence))
        return _MISSING_UNIT ** min(missing, _MAX_MISSING) if missing else 1.0, closed
