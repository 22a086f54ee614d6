"""A bounded cache by word. A hit costs no Python call, which `lru_cache` cannot match."""

from collections.abc import Callable
from typing import Any, TypeVar

_MOST_WORDS = 100_000
_LONGEST_WORD = 32

T = TypeVar("T")


class WordCache(dict[Any, T]):
    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __missing__(self, word: str | None) -> T:
        value = self._compute(word)
        if len(self) >= _MOST_WORDS:
            self.clear()
        if word is None or len(word) <= _LONGEST_WORD:
            self[word] = value
        return value
