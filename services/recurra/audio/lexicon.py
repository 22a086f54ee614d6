"""The words that a search may write, and the phrases that it favours, by their spellings.

Both are sorted lists and not tries, so a request's own take little more memory than its text did.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache

from recurra.audio.codec import SpeechCodec
from recurra.core.errors import BadInput

_COMPLETIONS_TRIED = 16
_REMEMBERED = 1024


def _spelling(word: str, codec: SpeechCodec) -> str:
    spelling = codec.spell(word)
    if spelling is None:
        raise BadInput(
            f"the model cannot spell {word!r:.60}: its transcripts never had one of those "
            "characters in that place. Write numbers as they are spoken"
        )
    return spelling


def _next_with(prefix: str, spellings: Sequence[str]) -> str | None:
    at = bisect_left(spellings, prefix)
    return spellings[at] if at < len(spellings) and spellings[at].startswith(prefix) else None


class Lexicon:
    """Some words, with those of a `base`, which is shared and not copied."""

    def __init__(self, words: Iterable[str], codec: SpeechCodec, base: "Lexicon | None" = None):
        self._words, self._base = {_spelling(word, codec): word for word in words}, base
        self._sorted = sorted(self._words)
        self.allows = lru_cache(_REMEMBERED)(self._allows)
        self.complete = lru_cache(_REMEMBERED)(self._complete)

    def _allows(self, prefix: str) -> bool:
        if _next_with(prefix, self._sorted) is not None:
            return True
        return self._base is not None and self._base.allows(prefix)

    def _complete(self, prefix: str) -> tuple[int, str]:
        """How many units an allowed prefix lacks to be a word, and that word."""
        if prefix in self._words:
            return 0, self._words[prefix]
        at = bisect_left(self._sorted, prefix)
        near = [s for s in self._sorted[at : at + _COMPLETIONS_TRIED] if s.startswith(prefix)]
        found = [(len(s) - len(prefix), self._words[s]) for s in near]
        if self._base and self._base.allows(prefix):
            found.append(self._base.complete(prefix))
        return min(found)


class Phrases:
    """A phrase earns `boost` for each of its words. One that is begun is lent a share of that,
    which it loses if it is not finished."""

    def __init__(self, phrases: Iterable[list[str]], boost: float, codec: SpeechCodec) -> None:
        self._worth = {
            "".join([_spelling(word, codec) for word in words]): boost * len(words)
            for words in phrases
        }
        self._sorted, self._word_starts = sorted(self._worth), codec.word_starts

    def follow(self, match: str, unit: str) -> tuple[str, float, float]:
        """`match` is the part of a phrase that a hypothesis ends with, and `unit` comes next, or
        is "" at the end. Gives the new match, what has just been earned, and what is lent."""
        match, earned = match + unit, 0.0
        while match:
            if unit and (phrase := _next_with(match, self._sorted)):
                return match, earned, self._worth[phrase] * len(match) / len(phrase)
            starts = [at for at in range(1, len(match)) if match[at] in self._word_starts]
            ends = starts if unit else [*starts, len(match)]
            whole = max((at for at in ends if match[:at] in self._worth), default=0)
            earned += self._worth.get(match[:whole], 0.0)
            match = match[whole or (starts[0] if starts else len(match)) :]
        return "", earned, 0.0
