"""Endpointing, and building an `Utterance` with word times from a search's transcripts.

Nothing here depends on the acoustic model or on how it was searched. Times are counted in
*steps*, the acoustic model's output frames.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated, NamedTuple

from pydantic import Field

from recurra.kinds.passages import Alternative
from recurra.kinds.utterances import Utterance, Word
from recurra.text.spacing import joined

MAX_UTTERANCE_STEPS = 750
# An utterance this long ends at the next breath, since one at the limit may be cut mid-word.
_LONG_STEPS, _BREATH_STEPS = 500, 8
# A model marks a unit with a spike. A word is taken to reach this far around its spikes.
_STEPS_BEFORE, _STEPS_AFTER = 2, 4

# The bounds are checked when a checkpoint is read.
Step = Annotated[int, Field(ge=0, lt=2**40)]
Weight = Annotated[float, Field(ge=0, le=1e100)]


class WordHypothesis(NamedTuple):
    """A word that a search proposes. Checkpoints store the fields in this order."""

    text: Annotated[str, Field(max_length=4096)]
    first_step: Step  # of its first unit's spike
    last_step: Step  # of its last unit's spike
    confidence: Weight  # the least probability among its units


class Transcript(NamedTuple):
    """One entry of a search's n-best list."""

    words: tuple[WordHypothesis, ...]
    probability: float


class Clock(NamedTuple):
    """Maps step numbers, which restart at each flush, to seconds in the stream."""

    origin_s: float  # the time of step 0
    step_s: float
    end_s: float  # no time is later than this

    def seconds(self, step: int) -> float:
        """Return the time at which `step` starts, to the millisecond."""
        return round(min(self.origin_s + max(0, step) * self.step_s, self.end_s), 3)


def is_too_long(length_steps: int, silent_steps: int) -> bool:
    """Return whether an utterance must end although the speaker has not paused."""
    return length_steps >= (_LONG_STEPS if silent_steps > _BREATH_STEPS else MAX_UTTERANCE_STEPS)


def text_of(words: Sequence[WordHypothesis]) -> str:
    """Join words with spaces, where their script uses them."""
    return joined([word.text for word in words])


def build_utterance(
    n_best: Sequence[Transcript], clock: Clock, end_step: int, alternatives: int, *, forced: bool
) -> Utterance:
    """Build the final result from an n-best list whose first transcript has words."""
    best = n_best[0]
    words = tuple(_with_times(best.words, clock, end_step))
    listed = tuple(
        Alternative(text_of(one.words), one.probability) for one in n_best[:alternatives]
    )
    times = words[0].start_s, words[-1].end_s
    return Utterance(text_of(best.words), *times, best.probability, forced, words, listed)


def _with_times(words: Sequence[WordHypothesis], clock: Clock, end_step: int) -> Iterator[Word]:
    """Widen each word around its spikes, without overlapping the next word or utterance."""
    starts = [words[0].first_step - _STEPS_BEFORE]
    starts += [max(b.first_step - _STEPS_BEFORE, a.first_step) for a, b in pairwise(words)]
    limits = [*starts[1:], end_step - _STEPS_BEFORE]
    for word, start, limit in zip(words, starts, limits, strict=True):
        end = max(start, min(word.last_step + _STEPS_AFTER, limit))
        yield Word(word.text, clock.seconds(start), clock.seconds(end), word.confidence)
