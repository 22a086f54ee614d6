"""Beam search over one source. It only keeps the hypotheses, and never calls a model.

Each step keeps the best `room` continuations of the live hypotheses. A hypothesis that ends shrinks
the beam by one, so a beam of one is greedy search, and a beam of n ends with n answers.
"""

from collections.abc import Callable, Sequence
from heapq import nlargest
from itertools import takewhile
from operator import eq
from typing import NamedTuple

Ids = tuple[int, ...]


Constraint = Callable[[Ids, bool], bool]
"""Whether a hypothesis may be kept, given its ids and whether it ends with them."""

_CONSTRAINED_CHOICES = 64


class Ended(NamedTuple):
    """A finished hypothesis."""

    score: float  # the log-probability over (length ** length_penalty), END included
    ids: Ids  # without END
    cut_short: bool  # whether it reached `max_tokens` before END


class Beam:
    """The hypotheses of one search. Under a `constraint`, it may end with no answer."""

    def __init__(
        self,
        width: int,
        max_tokens: int,
        length_penalty: float,
        end: int,
        constraint: Constraint | None = None,
    ) -> None:
        self.room = width  # how many hypotheses may still be live
        self.constraint = constraint
        self.live: list[tuple[float, Ids]] = [(0.0, ())]  # with their log-probabilities
        self.ended: list[Ended] = []  # best first, once none is live
        self._max_tokens, self._length_penalty, self._end = max_tokens, length_penalty, end

    @property
    def choices(self) -> int:
        """How many of each hypothesis's best next ids `advance` needs."""
        return _CONSTRAINED_CHOICES if self.constraint else self.room + 1

    def last_ids(self) -> list[int]:
        """Return each live hypothesis's last id, which is the decoder's next input."""
        return [ids[-1] if ids else self._end for _, ids in self.live]

    def advance(self, scores: Sequence[list[float]], choices: Sequence[list[int]]) -> list[int]:
        """Extend the hypotheses by a token, and return the parent of each one that is then live.

        `choices` holds each live hypothesis's best next ids, at least `self.choices` of them, and
        `scores` their log-probabilities.
        """
        before, end = self.live, self._end
        length, most = len(before[0][1]) + 1, self.choices
        candidates = [
            (-total - score, parent, choice)
            for parent, (total, _) in enumerate(before)
            for score, choice in zip(scores[parent][:most], choices[parent], strict=False)
            if length > 1 or choice != end  # an empty answer would drop the source unnoticed
        ]
        candidates.sort()
        self.live, parents = [], []
        for loss, parent, choice in candidates:
            ids = before[parent][1] if choice == end else (*before[parent][1], choice)
            ends = choice == end or length == self._max_tokens
            if self.constraint and not self.constraint(ids, ends):
                continue
            if ends:
                self.ended.append(Ended(-loss / length**self._length_penalty, ids, choice != end))
                self.room -= 1
            else:
                self.live.append((-loss, ids))
                parents.append(parent)
            if len(parents) == self.room:
                break
        if not parents:
            self.ended.sort(reverse=True)
        return parents

    def agreed(self) -> Sequence[int]:
        """Return the prefix that all remaining candidates share, which can no longer change."""
        everyone = [ids for _, ids in self.live] + [one.ids for one in nlargest(1, self.ended)]
        first, last = min(everyone), max(everyone)  # the two that differ soonest
        return [a for a, _ in takewhile(lambda pair: eq(*pair), zip(first, last, strict=False))]
