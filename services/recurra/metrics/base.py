"""`Metric`: a score's name with its direction. Whatever compares two scores does it here."""

import math
from typing import NamedTuple

Scores = dict[str, float | str]  # by name; a string describes a score, as a BLEU signature does


class Metric(NamedTuple):
    """A score that decides something: the best epoch, early stopping, or whether int8 is served."""

    name: str
    higher_is_better: bool

    def improvement(self, before: float, after: float) -> float:
        """Return how much better `after` is than `before`, which is negative if it is worse.

        A NaN or infinite `after` gives -inf, and any finite score improves on one that is not.
        """
        if not math.isfinite(after):
            return -math.inf
        if not math.isfinite(before):
            return math.inf
        return after - before if self.higher_is_better else before - after
