"""A trigram language model of the training transcripts, for shallow fusion in the search."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache

from pydantic import TypeAdapter

FILE = "language.json"
BOUNDARY = "."  # before an utterance and after it; no word is spelled so
_DISCOUNT = 0.8
_MAX_GRAMS = 300_000

# By a context of up to two words: how often it was seen, and how often each kept word followed.
_Counts = dict[str, tuple[int, dict[str, int]]]
_COUNTS = TypeAdapter(_Counts)


def count(transcripts: Iterable[list[str]], earlier: bytes = b"{}") -> bytes:
    """Count the transcripts' n-grams, add those of an `earlier` file, and return the new file."""
    seen: Counter[str] = Counter()
    grams: Counter[tuple[str, str]] = Counter()
    for context, (total, followers) in _COUNTS.validate_json(earlier).items():
        seen[context] = total
        grams.update({(context, word): times for word, times in followers.items()})
    for words in filter(None, transcripts):
        padded = [BOUNDARY, BOUNDARY, *words, BOUNDARY]
        for far, near, word in zip(padded, padded[1:], padded[2:], strict=False):
            for context in ("", near, f"{far} {near}"):
                seen[context] += 1
                grams[context, word] += 1
    kept: dict[str, dict[str, int]] = defaultdict(dict)
    for rank, ((context, word), times) in enumerate(grams.most_common()):
        if rank < _MAX_GRAMS or not context:
            kept[context][word] = times
    return _COUNTS.dump_json({context: (seen[context], kept[context]) for context in kept})


class NgramModel:
    """An interpolated trigram model with absolute discounting, scaled by `weight`."""

    def __init__(self, data: bytes, weight: float) -> None:
        counts, self._weight = _COUNTS.validate_json(data), weight
        total, words = counts.pop("")
        self._unigrams = {word: times / total for word, times in words.items()}
        # Each context's count, its followers' counts, and its backoff weight.
        self._contexts = {
            context: (seen, after, 1 - (sum(after.values()) - _DISCOUNT * len(after)) / seen)
            for context, (seen, after) in counts.items()
        }
        # An insertion bonus near an average word's cost, or the search would favour silence.
        self._word_bonus = -0.8 * sum(p * math.log(p) for p in self._unigrams.values())
        self.score = lru_cache(1 << 16)(self._score)

    def _score(self, far: str, near: str, word: str) -> float:
        """Return the weighted log probability of `word` after the words `far` and `near`.

        A word outside the training transcripts, which a request may add, scores 0.
        """
        if word not in self._unigrams:
            return 0.0
        probability = self._unigrams[word]
        for context in (near, f"{far} {near}"):
            if context in self._contexts:
                seen, followers, backoff = self._contexts[context]
                own = max(0.0, followers.get(word, 0) - _DISCOUNT) / seen
                probability = own + backoff * probability
        return self._weight * (math.log(probability) + self._word_bonus)
