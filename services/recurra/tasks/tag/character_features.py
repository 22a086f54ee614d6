"""The segmenter's character features: what its network sees of each character that is not a space.

It sees the character, the one before, and the next `lookahead`, but nothing past a space. So a word
is final as soon as a space follows it. For a script with no spaces it also sees the nearby pairs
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

from recurra.text.segmentation import LINE_BREAKS, SPACES

FILE = "letters.json"
INSIDE, WORD, SENTENCE = range(3)  # what starts at a character

# 0 is a character that has not been looked up yet. After these come the Unicode categories,
# which stand for unknown characters, and then the alphabet.
LINE_END, GAP, _FIRST_CATEGORY = 1, 2, 3
_CATEGORIES = ["Lu", "Ll", "Lo", "Nd", "Ps", "Pe", "Pd", "P", "Sc", "So", "S", "M", "L", ""]
_SPACE = re.compile(f"[{SPACES}]")
_NORMAL_FORMS = dict(zip("‘’“”123456789", "''\"\"000000000", strict=True))
_ZERO_WIDTH_JOINER = 0x200D
_EXTENDS = re.compile("[\u200c\u200d\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]")
_FLAGS = range(0x1F1E6, 0x1F200)
_MAX_ALPHABET, _MAX_PAIRS, _MAX_WORDS = 30_000, 100_000, 200_000
_WORD_LENGTHS = 2, 3, 4  # as many 16-bit ids as one key holds

Ints = NDArray[np.int64]


def _normalised(text: str) -> str:
    """Replace curly quotes with straight ones, and digits with 0."""
    return "".join([_NORMAL_FORMS.get(character, character) for character in text])


def _category_id(character: str) -> int:
    """Return the id that stands for any unknown character of this one's Unicode category."""
    category = unicodedata.category(character)
    return _FIRST_CATEGORY + next(
        i for i, prefix in enumerate(_CATEGORIES) if category.startswith(prefix)
    )


def code_points(text: str) -> NDArray[np.uint32]:
    """Return a text's code points as an array."""
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


class _NgramTable:
    """A sorted set of character n-grams, each with its ids packed into one integer key."""

    def __init__(self, packed: Iterable[int]) -> None:
        self.keys = np.array(sorted({0, 2**63 - 1, *packed}))

    def find(self, keys: Ints) -> Ints:
        """Return each key's index in the table, or 0 if it is absent."""
        indices = self.keys.searchsorted(keys)
        found: Ints = indices * (self.keys[indices] == keys)
        return found


class CharacterCodec:
    """Converts characters to the segmenter's feature ids.

    `pairs` and `words` are the known character bigrams and the lexicon of short words. Both are
    empty for a script with spaces.
    """

    def __init__(self, alphabet: str, lookahead: int, pairs: list[str], words: list[str]) -> None:
        self._alphabet, self._known_pairs, self._lexicon = alphabet, pairs, words
        self.lookahead, first = lookahead, _FIRST_CATEGORY + len(_CATEGORIES)
        self._known = {character: i for i, character in enumerate(alphabet, first)}
        # By code point. Only the pages that text touches take memory.
        self._ids = np.zeros(sys.maxunicode + 1, np.int16)
        self._extends = np.zeros(sys.maxunicode + 1, bool)
        self._window = np.arange(-1, lookahead + 1)
        self._pairs, self._words = (_NgramTable(map(self._packed, one)) for one in (pairs, words))
        self.uses_lexicon = bool(words)
        # For each id, the id that token dropout replaces it with.
        self.unknown = [*range(first), *map(_category_id, alphabet)]
        self._first_pair = len(self.unknown)
        self._first_lexicon_id = self._first_pair + len(self._pairs.keys)
        if self.uses_lexicon:
            self.unknown += [self._first_pair] * len(self._pairs.keys)
            self.unknown += range(
                self._first_lexicon_id, self._first_lexicon_id + 2 ** len(_WORD_LENGTHS)
            )
        self.size, self.width = len(self.unknown), len(self._window) + 5 * self.uses_lexicon

    @classmethod
    def fit(cls, texts: Sequence[str], words: Iterable[str], lookahead: int) -> Self:
        """Build a codec from raw training texts. Give `words` only for a script with no spaces."""
        texts, short = list(map(_normalised, texts)), [w for w in words if len(w) in _WORD_LENGTHS]
        characters = Counter(c for text in texts for c in text if not _SPACE.match(c))
        pairs = Counter(t[at : at + 2] for t in texts if short for at in range(len(t) - 1))
        return cls(
            "".join(_commonest(characters, _MAX_ALPHABET, 2)),
            lookahead,
            _commonest(pairs, _MAX_PAIRS, 2),
            _commonest(Counter(map(_normalised, short)), _MAX_WORDS, 1),
        )

    def with_lexicon(self, words: Iterable[str]) -> "CharacterCodec":
        """Return the same codec with another lexicon."""
        short = [_normalised(word) for word in words if len(word) in _WORD_LENGTHS]
        lexicon = [*short, ""] if self.uses_lexicon else []  # never empty, so the width is kept
        return CharacterCodec(self._alphabet, self.lookahead, self._known_pairs, lexicon)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Load a codec from the contents of its `FILE`."""
        return cls(**json.loads(data))

    def to_bytes(self) -> bytes:
        """Serialise the codec as the contents of its `FILE`."""
        fields = {"alphabet": self._alphabet, "lookahead": self.lookahead}
        fields |= {"pairs": self._known_pairs, "words": self._lexicon}
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()

    def ids(self, codes: NDArray[np.uint32]) -> NDArray[np.int16]:
        """Return the character id of each code point, caching those not met before."""
        ids = self._ids.take(codes)
        if ids.all():
            return ids
        for code in np.unique(codes[ids == 0]).tolist():
            character = chr(code)
            self._ids[code] = self._id(character)
            marks = unicodedata.category(character).startswith("M")
            self._extends[code] = marks or _EXTENDS.match(character) is not None
        return self._ids.take(codes)

    def continues_grapheme(self, codes: NDArray[np.uint32], at: Ints) -> NDArray[np.bool_]:
        """Return whether the character at each index in `at` is drawn as one with the one
        before."""
        here, before = codes[at], codes[at - 1]
        low, high = np.minimum(here, before), np.maximum(here, before)
        in_flag = (low >= _FLAGS.start) & (high < _FLAGS.stop)
        joined: NDArray[np.bool_] = self._extends[here] | (before == _ZERO_WIDTH_JOINER) | in_flag
        return joined

    def features(self, ids: NDArray[np.int16], at: Ints) -> NDArray[np.int32]:
        """Return the feature ids of the characters at the indices `at`, as [len(at), width].

        `ids` must end with more than `lookahead` spaces.
        """
        window = ids.take(self._window[:, None] + at)  # [offset, character]
        non_space = window > GAP
        for offset in range(3, len(window)):
            non_space[offset] &= non_space[offset - 1]
        window = np.where(non_space, window, GAP)
        if not self.uses_lexicon:
            return np.ascontiguousarray(window.T, np.int32)
        grams = [window.astype(np.int64)]
        for length in _WORD_LENGTHS:
            grams.append(grams[-1][:-1] << 16 | window[length - 1 :])
        pairs = self._first_pair + self._pairs.find(grams[1][:3])
        starts = sum((self._words.find(g[:2]) > 0) << bit for bit, g in enumerate(grams[1:]))
        rows = np.concatenate([window, pairs, self._first_lexicon_id + np.asarray(starts)])
        return np.ascontiguousarray(rows.T, np.int32)

    def _id(self, character: str) -> int:
        if _SPACE.match(character):
            return LINE_END if character in LINE_BREAKS else GAP
        return self._known.get(_NORMAL_FORMS.get(character, character)) or _category_id(character)

    def _packed(self, gram: str) -> int:
        """Return an n-gram's key in a `_NgramTable`."""
        return int.from_bytes(np.array(list(map(self._id, gram)), ">u2").tobytes())


def _commonest(counts: Counter[str], limit: int, min_count: int) -> list[str]:
    return [text for text, count in counts.most_common(limit) if count >= min_count]
