"""The lexicon that constrains a search, and the phrases that it boosts, indexed by spelling.

Both are sorted lists and not tries, so those that a request brings take little more memory than its
text did.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Protocol

from recurra.audio.codec import SpeechCodec
from recurra.core.errors import BadInput

_COMPLETIONS_TRIED = 16
_CACHE_SIZE = 1024


class Speller(Protocol):
    """Spells words in a model's units, a code point each."""

    @property
    def word_starts(self) -> frozenset[str]:
        """The units that begin a word."""

    def spell(self, word: str) -> str | None:
        """Return the word's spelling, or None if the model cannot write it."""


def _spelling(word: str, codec: Speller) -> str:
    """Spell a word in the model's units, or raise `BadInput` if it cannot be spelled."""
    spelling = codec.spell(word)
    if spelling is None:
        raise BadInput(
            f"the model cannot spell {word!r:.60}: its transcripts never had one of those "
            "characters in that place. Write numbers as they are spoken"
        )
    return spelling


def _first_with_prefix(prefix: str, spellings: Sequence[str]) -> str | None:
    """Return the first of the sorted `spellings` that starts with `prefix`, if any does."""
    at = bisect_left(spellings, prefix)
    return spellings[at] if at < len(spellings) and spellings[at].startswith(prefix) else None


class Lexicon:
    """The words that a search may output: `words`, and those of `base`, which is not copied."""

    def __init__(self, words: Iterable[str], codec: SpeechCodec, base: "Lexicon | None" = None):
        self._words, self._base = {_spelling(word, codec): word for word in words}, base
        self._sorted = sorted(self._words)
        self.allows = lru_cache(_CACHE_SIZE)(self._allows)
        self.complete = lru_cache(_CACHE_SIZE)(self._complete)

    def _allows(self, prefix: str) -> bool:
        """Return whether some word's spelling starts with `prefix`."""
        if _first_with_prefix(prefix, self._sorted) is not None:
            return True
        return self._base is not None and self._base.allows(prefix)

    def _complete(self, prefix: str) -> tuple[int, str]:
        """Finish a half-spelled word, for an utterance that ends in the middle of one.

        Returns the number of missing units and the word, for the shortest of the first few words
        that start with `prefix`.
        """
        if prefix in self._words:
            return 0, self._words[prefix]
        at = bisect_left(self._sorted, prefix)
        near = [s for s in self._sorted[at : at + _COMPLETIONS_TRIED] if s.startswith(prefix)]
        found = [(len(s) - len(prefix), self._words[s]) for s in near]
        if self._base and self._base.allows(prefix):
            found.append(self._base.complete(prefix))
        return min(found)


class Phrases:
    """Contextual biasing: a complete phrase adds `boost` to the log score for each word.

    A partly matched phrase gets a provisional boost in proportion to the units matched, which keeps
    it in the beam. That boost is withdrawn if the match fails.
    """

    def __init__(self, phrases: Iterable[list[str]], boost: float, codec: Speller) -> None:
        self._boosts = {
            "".join([_spelling(word, codec) for word in words]): boost * len(words)
            for words in phrases
        }
        self._sorted, self._word_starts = sorted(self._boosts), codec.word_starts

    def provisional(self, match: str) -> float:
        """Return the provisional boost of the start of a phrase, or 0 if it starts none."""
        phrase = _first_with_prefix(match, self._sorted)
        return self._boosts[phrase] * len(match) / len(phrase) if phrase else 0.0

    def follow(self, match: str, unit: str) -> tuple[str, float, float]:
        """Advance the phrase matcher by one unit, or by "" at the end of the utterance.

        `match` is the prefix of a phrase that has been matched so far. Return the new match, the
        boost of any phrases just completed, and the provisional boost of the new match.
        """
        match, earned = match + unit, 0.0
        while match:
            if unit and (provisional := self.provisional(match)):
                return match, earned, provisional
            # The match has failed. Credit the longest whole phrase at its front, and try again from
            # the end of that phrase, or else from the next word.
            starts = [at for at in range(1, len(match)) if match[at] in self._word_starts]
            ends = starts if unit else [*starts, len(match)]
            whole = max((at for at in ends if match[:at] in self._boosts), default=0)
            earned += self._boosts.get(match[:whole], 0.0)
            match = match[whole or (starts[0] if starts else len(match)) :]
        return "", earned, 0.0
