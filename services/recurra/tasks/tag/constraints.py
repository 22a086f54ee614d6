"""Constrained decoding of BIOES labels, so that every entity has a beginning and an end."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recurra.kinds.entities import OUTSIDE
from recurra.pipelines.probabilities import softmax
from recurra.runtime.session import Array
from recurra.tasks.tag.scheme import may_follow

Ids = NDArray[np.int64]


class Constraints:
    """The valid transitions between a model's BIOES labels."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.outside = labels.index(OUTSIDE)
        self._allowed = np.array([[may_follow(a, b) for b in labels] for a in labels])
        self._cost = np.where(self._allowed, 0, -np.inf).astype(np.float32)  # [before, label]
        self._follows: list[list[bool]] = self._allowed.tolist()
        # What each label becomes when its sentence ends on it. Only an open one changes.
        closing = {"B": "S", "I": "E"}
        self.closed = [labels.index(closing.get(one[0], one[0]) + one[1:]) for one in labels]

    def repair(self, logits: Array, best: Ids, scores: Array, lengths: Sequence[int]) -> None:
        """Replace each invalid sentence's `best` labels and `scores`, in place, with the likeliest
        valid path.

        The sentences lie end to end, with a row for each word.
        """
        ends = np.cumsum(lengths)
        before = np.roll(best, 1)
        before[ends - lengths] = self.outside
        bad = ~self._allowed[before, best]
        bad[ends - 1] |= ~self._allowed[best[ends - 1], self.outside]
        for sentence in np.unique(ends.searchsorted(np.flatnonzero(bad), "right")).tolist():
            words = slice(ends[sentence] - lengths[sentence], ends[sentence])
            best[words] = self._viterbi(logits[words])
            scores[words] = _probabilities(logits[words], best[words])

    def next(self, before: int, logits: Array, best: int, score: float) -> tuple[int, float]:
        """Return the likeliest label that may follow `before`, and its probability.

        `best` and `score` are those of the unconstrained choice.
        """
        if self._follows[before][best]:
            return best, score
        chosen = (logits + self._cost[before]).argmax(keepdims=True)
        return int(chosen[0]), float(_probabilities(logits[None], chosen)[0])

    def _viterbi(self, logits: Array) -> list[int]:
        """Return the likeliest valid labels of one sentence."""
        totals = np.empty_like(logits)
        totals[0] = logits[0] + self._cost[self.outside]
        for at in range(1, len(logits)):
            totals[at] = (totals[at - 1, :, None] + self._cost).max(0) + logits[at]
        path = [self.outside]
        for row in totals[::-1]:
            path.append(int((row + self._cost[:, path[-1]]).argmax()))
        return path[:0:-1]


def _probabilities(logits: Array, labels: Ids) -> Array:
    chosen: Array = softmax(logits)[np.arange(len(labels)), labels]
    return chosen
