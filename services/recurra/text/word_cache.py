"""A bounded per-word cache. A hit runs no Python code, which makes it faster than `lru_cache`."""

from collections.abc import Callable
from typing import Any, TypeVar

_MAX_ENTRIES = 100_000
_MAX_CACHED_WORD_CHARS = 32

T = TypeVar("T")


class WordCache(dict[Any, T]):
    """A dict that computes missing values, and empties itself when it is full."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __missing__(self, word: str | None) -> T:
        value = self._compute(word)
        if len(self) >= _MAX_ENTRIES:
            self.clear()
        if word is None or len(word) <= _MAX_CACHED_WORD_CHARS:
            self[word] = value
        return value
