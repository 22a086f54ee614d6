"""Text input: raw text, or pre-tokenised words."""

from collections.abc import Mapping
from itertools import accumulate

from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_WORD_CHARS
from recurra.kinds.base import InputKind

_WORD_COST = 4  # on top of a word's characters


class TextKind(InputKind):
    """Raw text, which costs 1 a code point. A model that takes it also takes words."""

    chunk_types = (str, list)

    def cost(self, chunk: str) -> int:
        return len(chunk) or 1

    def checked_cost(self, chunk: str) -> int:
        try:
            chunk.encode()
        except UnicodeEncodeError as error:
            raise BadInput(f"the text has a lone surrogate at position {error.start}") from None
        return len(chunk) or 1

    def split(self, chunk: str, max_cost: int) -> list[str]:
        return [chunk[start : start + max_cost] for start in range(0, len(chunk), max_cost)]

    def after(self, chunk: str, spent: int) -> str:
        return chunk[spent:]

    def from_body(self, body: bytes, dtypes: Mapping[str, str]) -> str:
        return body.decode("utf-8-sig", "replace")


class _WordsKind(InputKind):
    """Words that the client has split already. The server neither joins nor splits them."""

    chunk_types = (list,)

    def cost(self, chunk: list[str]) -> int:
        return len("".join(chunk)) + _WORD_COST * len(chunk) or 1

    def checked_cost(self, chunk: list[str]) -> int:
        try:
            text = "".join(chunk)
        except TypeError:
            raise unknown_input(chunk) from None
        if not text.isascii():
            TEXT.checked_cost(text)
        return len(text) + _WORD_COST * len(chunk) or 1

    def split(self, chunk: list[str], max_cost: int) -> list[list[str]]:
        pieces: list[list[str]] = [[]]
        room = max_cost
        for word in chunk:
            if len(word) > MAX_WORD_CHARS:
                raise TooLarge(f"a word has {len(word)} characters; the limit is {MAX_WORD_CHARS}")
            if len(word) + _WORD_COST > room:
                pieces.append([])
                room = max_cost
            pieces[-1].append(word)
            room -= len(word) + _WORD_COST
        return pieces

    def after(self, chunk: list[str], spent: int) -> list[str]:
        costs = accumulate([len(word) + _WORD_COST for word in chunk])
        return [word for word, total in zip(chunk, costs, strict=True) if total > spent]


def unknown_input(given: object) -> BadInput:
    """Return the error for a caller's input that is of no kind at all."""
    return BadInput(f"input is a str, a list of str, bytes or a dict of arrays, not {given!r:.60}")


TEXT = TextKind("text", "text")
PROMPT = TextKind("prompt", "text")
"""Text that a language model continues or scores. A flush ends each prompt."""
DOCUMENT = TextKind("document", "text")
"""Text that means something only when it is whole, such as a tree. A flush ends each document."""
WORDS = _WordsKind("words", "pre-tokenised words")
