"""CTC prefix beam search over one utterance, held to a lexicon. It never sees a model.

It is given only the steps at which some unit has a chance. Any other step counts as a sure blank,
so silence costs nothing.
"""

import math
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from recurra.audio.lexicon import Lexicon, Phrases
from recurra.audio.ngram import EDGE, NgramModel

MAX_UTTERANCE_STEPS = 750
_BEAM_RANGE = math.log(1e-4)  # how far behind the best a hypothesis may fall
_MISSING_UNIT = 1e-3  # the probability of a word's last unit going unheard
_MOST_MISSING = 4

Step = Annotated[int, Field(ge=0, lt=2**40)]
Share = Annotated[float, Field(ge=0, le=1e100)]
_Spelling = Annotated[str, Field(max_length=MAX_UTTERANCE_STEPS)]
# A word, the steps of its first and last units, and the least probability among its units.
WordHypothesis = tuple[Annotated[str, Field(max_length=4096)], Step, Step, Share]
Hypothesis = tuple[
    _Spelling,  # of all of it
    Share,  # the probability of its paths that end in a blank, over the beam's `scale`
    Share,  # and of those that end in its last unit
    Annotated[
        tuple[WordHypothesis, ...], Field(max_length=MAX_UTTERANCE_STEPS)
    ],  # its finished words
    WordHypothesis,  # the open word, as a spelling
    # The phrase that it is in, what its words and phrases have earned, and the boost that is lent.
    tuple[_Spelling, Annotated[float, Field(ge=-1e6, le=1e6)], Share],
]
START: tuple[Hypothesis, ...] = (("", 1.0, 0.0, (), ("", 0, 0, 1.0), ("", 0.0, 0.0)),)


class Ending(NamedTuple):
    words: tuple[WordHypothesis, ...]
    probability: float


class PrefixBeamSearch:
    def __init__(
        self,
        lexicon: Lexicon,
        language: NgramModel,
        phrases: Phrases | None,
        word_starts: frozenset[str],
        width: int,
    ) -> None:
        self.lexicon, self._language, self._phrases = lexicon, language, phrases
        self._word_starts, self._width = word_starts, width

    def advance(
        self,
        beam: tuple[Hypothesis, ...],
        step: int,
        after_blank: bool,
        blank: float,
        units: list[tuple[float, str]],
    ) -> tuple[tuple[Hypothesis, ...], float]:
        """The beam after `step`, best first, and the log of what its probabilities were divided
        by. `units` are the step's likely ones, best first, with their probabilities."""
        lexicon, phrases, word_starts = self.lexicon, self._phrases, self._word_starts
        blank = max(blank, 1e-12)  # so that some hypothesis always lives
        grown: dict[str, list[Any]] = {
            one[0]: [(one[1] + one[2]) * blank, 0.0, *one[3:]] for one in beam
        }
        # Paths far behind the best so far are never made, unless a boost might lift them.
        reach = 0.0 if phrases else math.exp(_BEAM_RANGE)
        floor = (beam[0][1] + beam[0][2]) * blank * reach
        for spelling, ends_blank, ends_unit, words, word, boost in beam:
            finished = None
            if after_blank:
                ends_blank, ends_unit = ends_blank + ends_unit, 0.0
            for probability, unit in units:
                if unit == spelling[-1:]:
                    grown[spelling][1] += ends_unit * probability
                    mass = ends_blank * probability
                else:
                    mass = (ends_blank + ends_unit) * probability
                if mass <= floor:
                    continue
                if unit not in word_starts:
                    done, opened = words, (word[0] + unit, word[1], step, min(word[3], probability))
                elif word[0]:
                    finished = finished or self._finish(word)
                    done, opened = (*words, finished[1]), (unit, step, step, probability)
                    mass *= finished[0]
                else:
                    done, opened = words, (unit, step, step, probability)
                if mass <= floor or not lexicon.allows(opened[0]):
                    continue
                if mass * reach > floor:
                    floor = mass * reach
                known = grown.get(spelling + unit)
                if known is None:
                    now = boost
                    if done is not words:
                        now = boost[0], boost[1] + self._worth(words, done[-1][0]), boost[2]
                    if phrases:
                        match, earned, lent = phrases.follow(boost[0], unit)
                        now = match, now[1] + earned, lent
                    grown[spelling + unit] = [0.0, mass, done, opened, now]
                    continue
                if mass > known[0] + known[1]:  # its times are those of its likeliest path
                    known[2:4] = done, opened
                known[1] += mass

        # The best by what it has earned always stays, since the others may lose what is lent.
        ranked = [
            (math.log(total) + one[4][1], spelling, one)
            for spelling, one in grown.items()
            if (total := one[0] + one[1])
        ]
        ranked.sort(key=itemgetter(0), reverse=True)
        if phrases:
            lent_to = [(score + one[4][2], key, one) for score, key, one in ranked[1:]]
            ranked[1:] = sorted(lent_to, key=itemgetter(0), reverse=True)
        kept = [one for one in ranked[: self._width] if one[0] >= ranked[0][0] + _BEAM_RANGE]
        scale = max([one[0] + one[1] for _, _, one in kept])
        return tuple(
            [(key, one[0] / scale, one[1] / scale, one[2], one[3], one[4]) for _, key, one in kept]
        ), math.log(scale)

    def best_words(self, beam: tuple[Hypothesis, ...]) -> tuple[WordHypothesis, ...]:
        words, word = beam[0][3:5]
        return (*words, self._finish(word)[1]) if word[0] else words

    def end(self, beam: tuple[Hypothesis, ...], log_scale: float) -> list[Ending]:
        """The distinct transcripts, best first. The language model and boosting move their order,
        and not their probabilities."""
        found: dict[tuple[str, ...], tuple[float, tuple[WordHypothesis, ...], float]] = {}
        for _, ends_blank, ends_unit, words, word, (match, earned, _) in beam:
            mass = ends_blank + ends_unit
            if word[0]:
                chance, finished = self._finish(word)
                earned += self._worth(words, finished[0])
                words, mass = (*words, finished), mass * chance
                earned += self._worth(words, EDGE)
            if self._phrases:
                earned += self._phrases.follow(match, "")[1]
            texts = tuple([one[0] for one in words])
            before, words, earned = found.get(texts, (0.0, words, earned))
            found[texts] = before + mass, words, earned
        ranked = sorted(found.values(), key=lambda one: -math.log(one[0] or 1e-300) - one[2])
        scale = math.exp(log_scale)
        return [Ending(words, min(1.0, mass * scale)) for mass, words, _ in ranked]

    def _worth(self, before: tuple[WordHypothesis, ...], word: str) -> float:
        far = before[-2][0] if before[1:] else EDGE
        return self._language.score(far, before[-1][0] if before else EDGE, word)

    def _finish(self, word: WordHypothesis) -> tuple[float, WordHypothesis]:
        """The open word as a whole one, with the chance of any units that it lacks. Were a part
        word a dead end, one unheard letter could cost the rest of the utterance."""
        missing, text = self.lexicon.complete(word[0])
        if not missing:
            return 1.0, (text, word[1], word[2], word[3])
        return _MISSING_UNIT ** min(missing, _MOST_MISSING), (text, *word[1:3], _MISSING_UNIT)
