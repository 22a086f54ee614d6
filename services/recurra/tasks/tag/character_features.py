"""The segmenter's codec: what its network sees of each character that is not a space.

It sees the character, the one before, and the next `lookahead`, but nothing past a space. So a word
is settled as soon as a space follows it. For a script with no spaces it also sees the nearby pairs
of characters, and which of the training words start here.

Stored models depend on these definitions, so changing one needs a new model format.
"""

import json
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

FILE = "letters.json"
INSIDE, WORD, SENTENCE = range(3)  # what starts at a character

# 0 is a character that has not been looked up yet. After these come the kinds that stand for an
# unknown character, and then the alphabet.
LINE_END, GAP, _FIRST_KIND = 1, 2, 3
_KINDS = ["Lu", "Ll", "Lo", "Nd", "Ps", "Pe", "Pd", "P", "Sc", "So", "S", "M", "L", ""]
_LINE_ENDS = "\n\r\v\f\x85\u2028\u2029"
SPACES = r"\s\u200b\ufeff"
_SPACE = re.compile(f"[{SPACES}]")
_PLAIN = dict(zip("‘’“”123456789", "''\"\"000000000", strict=True))
_ZERO_WIDTH_JOINER = 0x200D
_EXTENDS = re.compile("[\u200c\u200d\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]")
_FLAGS = range(0x1F1E6, 0x1F200)
_MAX_ALPHABET, _MAX_PAIRS, _MAX_WORDS = 30_000, 100_000, 200_000
_WORD_LENGTHS = 2, 3, 4  # as many 16-bit ids as one key holds

Ints = NDArray[np.int64]


def _plain(text: str) -> str:
    return "".join([_PLAIN.get(character, character) for character in text])


def _kind(character: str) -> int:
    category = unicodedata.category(character)
    return _FIRST_KIND + next(i for i, kind in enumerate(_KINDS) if category.startswith(kind))


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


class _Grams:
    """Short strings, found by their packed ids."""

    def __init__(self, packed: Iterable[int]) -> None:
        self.keys = np.array(sorted({0, 2**63 - 1, *packed}))

    def find(self, keys: Ints) -> Ints:
        """Each key's place, or 0."""
        places = self.keys.searchsorted(keys)
        found: Ints = places * (self.keys[places] == keys)
        return found


class CharacterCodec:
    def __init__(self, alphabet: str, lookahead: int, pairs: list[str], words: list[str]) -> None:
        self._fields = {
            "alphabet": alphabet,
            "lookahead": lookahead,
            "pairs": pairs,
            "words": words,
        }
        self.lookahead, first = lookahead, _FIRST_KIND + len(_KINDS)
        self._known = {character: i for i, character in enumerate(alphabet, first)}
        # By code point. Only the pages that text touches take memory.
        self._ids = np.zeros(sys.maxunicode + 1, np.int16)
        self._extends = np.zeros(sys.maxunicode + 1, bool)
        self._window = np.arange(-1, lookahead + 1)
        self._pairs, self._words = (_Grams(map(self._packed, one)) for one in (pairs, words))
        self.sees_words = bool(words)
        # Each id's stand-in for when it is unknown.
        self.unknown = [*range(first), *map(_kind, alphabet)]
        self._first_pair = len(self.unknown)
        self._first_set = self._first_pair + len(self._pairs.keys)
        if self.sees_words:
            self.unknown += [self._first_pair] * len(self._pairs.keys)
            self.unknown += range(self._first_set, self._first_set + 2 ** len(_WORD_LENGTHS))
        self.size, self.width = len(self.unknown), len(self._window) + 5 * self.sees_words

    @classmethod
    def fit(cls, texts: Sequence[str], words: Iterable[str], lookahead: int) -> Self:
        """Give `words` only for a script with no spaces."""
        texts, short = list(map(_plain, texts)), [w for w in words if len(w) in _WORD_LENGTHS]
        characters = Counter(c for text in texts for c in text if not _SPACE.match(c))
        pairs = Counter(t[at : at + 2] for t in texts if short for at in range(len(t) - 1))
        return cls(
            "".join(_commonest(characters, _MAX_ALPHABET, 2)),
            lookahead,
            _commonest(pairs, _MAX_PAIRS, 2),
            _commonest(Counter(map(_plain, short)), _MAX_WORDS, 1),
        )

    def knowing(self, words: Iterable[str]) -> "CharacterCodec":
        """The same codec with other words."""
        short = [_plain(word) for word in words if len(word) in _WORD_LENGTHS]
        fields = self._fields | {"words": [*short, ""] if self.sees_words else []}
        return CharacterCodec(**fields)  # type: ignore[arg-type]

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**json.loads(data))

    def to_bytes(self) -> bytes:
        return json.dumps(self._fields, ensure_ascii=False, separators=(",", ":")).encode()

    def ids(self, codes: NDArray[np.uint32]) -> NDArray[np.int16]:
        ids = self._ids.take(codes)
        if ids.all():
            return ids
        for code in np.unique(codes[ids == 0]).tolist():
            character = chr(code)
            self._ids[code] = self._id(character)
            marks = unicodedata.category(character).startswith("M")
            self._extends[code] = marks or _EXTENDS.match(character) is not None
        return self._ids.take(codes)

    def joined(self, codes: NDArray[np.uint32], at: Ints) -> NDArray[np.bool_]:
        """Whether each of these characters is drawn as one with the character before."""
        here, before = codes[at], codes[at - 1]
        flags = (np.minimum(here, before) >= _FLAGS.start) & (
            np.maximum(here, before) < _FLAGS.stop
        )
        joined: NDArray[np.bool_] = self._extends[here] | (before == _ZERO_WIDTH_JOINER) | flags
        return joined

    def features(self, ids: NDArray[np.int16], at: Ints) -> NDArray[np.int32]:
        """[len(at), width]. `ids` ends with more than `lookahead` spaces."""
        window = ids.take(self._window[:, None] + at)  # [place, character]
        solid = window > GAP
        for place in range(3, len(window)):
            solid[place] &= solid[place - 1]
        window = np.where(solid, window, GAP)
        if not self.sees_words:
            return np.ascontiguousarray(window.T, np.int32)
        grams = [window.astype(np.int64)]
        for length in _WORD_LENGTHS:
            grams.append(grams[-1][:-1] << 16 | window[length - 1 :])
        pairs = self._first_pair + self._pairs.find(grams[1][:3])
        starts = sum((self._words.find(g[:2]) > 0) << bit for bit, g in enumerate(grams[1:]))
        rows = np.concatenate([window, pairs, self._first_set + np.asarray(starts)])
        return np.ascontiguousarray(rows.T, np.int32)

    def _id(self, character: str) -> int:
        if _SPACE.match(character):
            return LINE_END if character in _LINE_ENDS else GAP
        return self._known.get(_PLAIN.get(character, character)) or _kind(character)

    def _packed(self, gram: str) -> int:
        return int.from_bytes(np.array(list(map(self._id, gram)), ">u2").tobytes())


def _commonest(counts: Counter[str], most: int, fewest: int) -> list[str]:
    return [text for text, count in counts.most_common(most) if count >= fewest]
