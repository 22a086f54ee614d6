"""An imported recogniser's tokens: turning them into words, and spelling them for phrase boosting.

A token stands for some bytes of UTF-8. Its symbol is plain text with "▁" for a space, or one byte
written as <0xE4> (byte fallback). In byte-level BPE, each character of a symbol stands for a byte.
"""

import codecs
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, count

from recurra.audio.utterances import WordHypothesis
from recurra.text.spacing import WRITTEN_WORD, joined, words_of

_SPACE_MARK = "▁"
_UTF_8 = codecs.getincrementaldecoder("utf-8")
_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CONTINUATION_BYTES = range(0x80, 0xC0)
# The first byte of a kana or a Chinese character, each of which counts as a word.
_UNSPACED_START = re.compile(rb"(?=[\xe3-\xe9\xf0])")


def _byte_alphabet() -> dict[str, int]:
    """Return the byte that each character of byte-level BPE stands for.

    Printable ASCII stands for itself. The other bytes take the letters from U+0100 on, in order,
    but for those that Unicode normalisation would change.
    """
    letters = (c for c in map(chr, count(0x100)) if unicodedata.is_normalized("NFKC", c))
    return {chr(byte) if 32 <= byte < 127 else next(letters): byte for byte in range(256)}


_BYTE_OF = _byte_alphabet()


class Tokens:
    """A table of tokens. It also spells words as `Phrases` needs: a space, then a byte a unit."""

    word_starts = frozenset(" ")

    def __init__(self, symbols: Sequence[str]) -> None:
        texts = [symbol.replace(_SPACE_MARK, " ") for symbol in symbols]
        used = set("".join(texts))
        # No language has the letters for most of the 64 continuation bytes.
        continuations = [c for c in used if _BYTE_OF.get(c) in _CONTINUATION_BYTES]
        self.is_byte_level = used <= {*_BYTE_OF, "⁇"} and len(continuations) > 48
        self._bytes = list(map(self._bytes_of, texts))
        self._has_bytes = self.is_byte_level or any(map(_BYTE.fullmatch, texts))

    def _bytes_of(self, text: str) -> bytes:
        if byte := _BYTE.fullmatch(text):
            return bytes.fromhex(byte[1])
        return (
            bytes(_BYTE_OF.get(c, ord(" ")) for c in text) if self.is_byte_level else text.encode()
        )

    def text(self, tokens: Sequence[int]) -> str:
        """Return the text of `words`, without the cost of timing them."""
        text = b"".join(map(self._bytes.__getitem__, tokens)).decode(errors="ignore")
        return joined(text.split() if text.isascii() else WRITTEN_WORD.findall(text))

    def words(
        self, tokens: Sequence[int], steps: Sequence[int], probabilities: Sequence[float]
    ) -> tuple[WordHypothesis, ...]:
        """Group tokens into words. Bytes that make no character are dropped."""
        decoder = _UTF_8(errors="ignore")
        texts = [decoder.decode(self._bytes[token]) for token in tokens]
        ends, words = list(accumulate(map(len, texts))), []
        for word in WRITTEN_WORD.finditer("".join(texts)):
            first, last = bisect_right(ends, word.start()), bisect_right(ends, word.end() - 1)
            while first and not texts[first - 1]:  # those tokens began its first character
                first -= 1
            confidence = min(probabilities[first : last + 1])
            words.append(WordHypothesis(word[0], steps[first], steps[last], confidence))
        return tuple(words)

    @cached_property
    def spellings(self) -> list[str]:
        """Each token's spelling: in lower case, with a space in place of any punctuation."""
        return [_as_units(_normalised(data)) for data in self._bytes]

    @cached_property
    def _characters(self) -> frozenset[str]:
        return frozenset(b"".join(map(_normalised, self._bytes)).decode(errors="ignore"))

    def spell(self, word: str) -> str | None:
        """Spell one of `words_of`, or return None if the tokens lack one of its characters."""
        if not (self._has_bytes or self._characters.issuperset(word)):
            return None
        return " " + _as_units(word.encode()).lstrip(" ")


def _normalised(data: bytes) -> bytes:
    """Normalise a token's text as `words_of` does, but keep the gaps at its ends."""
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return data.lower()
    # The letters around it keep an apostrophe or a gap at either end from being dropped.
    return " ".join(words_of(f"q{text}q"))[1:-1].encode()


def _as_units(data: bytes) -> str:
    return _UNSPACED_START.sub(b" ", data).decode("latin-1")
