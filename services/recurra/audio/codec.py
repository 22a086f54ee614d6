"""The speech codec that training and serving share: frame sizes, and the output units.

A *hop* is 10 ms of audio, a *frame* is the window that ends with a hop, and a *step* is the frames
that the network takes at once.

A *unit* is a character in one of three positions: alone as a word, first in a word, or later in
one. So no unit is spent on spaces, and the letter "s" is not confused with the start of "six". A
*spelling* is a string with one code point for each unit: its number. Number 0 is CTC's blank.
"""

from collections import Counter
from collections.abc import Iterable

from pydantic import BaseModel

from recurra.audio.resample import HOPS_PER_S
from recurra.core.errors import BadInput

FILE = "codec.json"
FRAME_HOPS = 3  # a frame ends with its own hop
STEP_HOPS = 4  # the network takes this many frames at once
STEP_S = STEP_HOPS / HOPS_PER_S
BLANK = 0

_ALONE, _FIRST, _LATER = "=", "^", "+"


class _Stored(BaseModel):
    """The content of `codec.json`."""

    sample_rate: int
    units: list[str]  # each a position and a character
    words: list[str]  # commonest first


class SpeechCodec:
    """A model's sample rate, its output units and its vocabulary."""

    def __init__(self, stored: _Stored) -> None:
        self._stored = stored
        self.sample_rate, self.words = stored.sample_rate, stored.words
        self.hop = stored.sample_rate // HOPS_PER_S
        self.size = 1 + len(stored.units)
        self._codes = {unit: chr(number) for number, unit in enumerate(stored.units, 1)}
        self.word_starts = frozenset(c for unit, c in self._codes.items() if unit[0] != _LATER)

    @classmethod
    def fit(cls, words: Iterable[str], sample_rate: int) -> "SpeechCodec":
        """Collect the units and the vocabulary from the words of the training transcripts."""
        ranked = [word for word, _ in Counter(words).most_common()]
        units = sorted({unit for word in ranked for unit in _units(word)})
        return cls(_Stored(sample_rate=sample_rate, units=units, words=ranked))

    def with_words(self, words: Iterable[str]) -> "SpeechCodec":
        """Return a codec with the same units and more words, for fine-tuning."""
        known = list(dict.fromkeys([*self.words, *words]))
        if unspelled := [word for word in known if self.spell(word) is None]:
            raise BadInput(
                f"fine-tuning keeps the model's letters, which cannot spell {unspelled[0]!r}"
            )
        return SpeechCodec(self._stored.model_copy(update={"words": known}))

    @classmethod
    def from_bytes(cls, data: bytes) -> "SpeechCodec":
        """Read a codec from the content of its file."""
        return cls(_Stored.model_validate_json(data))

    def to_bytes(self) -> bytes:
        """Return the content of the codec's file."""
        return self._stored.model_dump_json().encode()

    def spell(self, word: str) -> str | None:
        """Return the word's spelling, or None if it needs a unit that training never saw."""
        try:
            return "".join([self._codes[unit] for unit in _units(word)])
        except KeyError:
            return None


def _units(word: str) -> list[str]:
    return [(_FIRST if word[1:] else _ALONE) + word[0], *(_LATER + c for c in word[1:])]
