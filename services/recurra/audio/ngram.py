"""A trigram model of the training transcripts, which settles what the sound leaves in doubt."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache

from pydantic import TypeAdapter

FILE = "language.json"
EDGE = "."  # before an utterance and after it; no word is spelled so
_DISCOUNT = 0.8
_MOST_GRAMS = 300_000

# By a context of up to two words: how often it was seen, and how often each kept word followed.
_Counts = dict[str, tuple[int, dict[str, int]]]
_COUNTS = TypeAdapter(_Counts)


def count(transcripts: Iterable[list[str]], earlier: bytes = b"{}") -> bytes:
    """The model's file, with the counts of an `earlier` one added."""
    seen: Counter[str] = Counter()
    grams: Counter[tuple[str, str]] = Counter()
    for context, (total, followers) in _COUNTS.validate_json(earlier).items():
        seen[context] = total
        grams.update({(context, word): times for word, times in followers.items()})
    for words in filter(None, transcripts):
        padded = [EDGE, EDGE, *words, EDGE]
        for far, near, word in zip(padded, padded[1:], padded[2:], strict=False):
            for context in ("", near, f"{far} {near}"):
                seen[context] += 1
                grams[context, word] += 1
    kept: dict[str, dict[str, int]] = defaultdict(dict)
    for rank, ((context, word), times) in enumerate(grams.most_common()):
        if rank < _MOST_GRAMS or not context:
            kept[context][word] = times
    return _COUNTS.dump_json({context: (seen[context], kept[context]) for context in kept})


class NgramModel:
    """Interpolated, with absolute discounting."""

    def __init__(self, data: bytes, weight: float) -> None:
        counts, self._weight = _COUNTS.validate_json(data), weight
        total, words = counts.pop("")
        self._alone = {word: times / total for word, times in words.items()}
        # Each context with the share of its probability that goes to the next shorter one.
        self._after = {
            context: (
                seen,
                followers,
                1 - (sum(followers.values()) - _DISCOUNT * len(followers)) / seen,
            )
            for context, (seen, followers) in counts.items()
        }
        # About what a usual word costs. It is given back, or the search would favour silence.
        self._usual = -0.8 * sum(share * math.log(share) for share in self._alone.values())
        self.score = lru_cache(1 << 16)(self._score)

    def _score(self, far: str, near: str, word: str) -> float:
        """What `word` adds to a hypothesis. One that a request has brought adds nothing."""
        if word not in self._alone:
            return 0.0
        probability = self._alone[word]
        for context in (near, f"{far} {near}"):
            if context in self._after:
                seen, followers, spare = self._after[context]
                own = max(0.0, followers.get(word, 0) - _DISCOUNT) / seen
                probability = own + spare * probability
        return self._weight * (math.log(probability) + self._usual)
