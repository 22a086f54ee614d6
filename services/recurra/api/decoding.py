"""A caller's settings for beam search and sampling."""

from collections.abc import Sequence
from typing import NamedTuple

from recurra.core import limits
from recurra.core.errors import BadInput, TooLarge

_WHOLE_NUMBERS = {
    "beam": limits.MAX_BEAM,
    "alternatives": limits.MAX_BEAM,
    "max_tokens": limits.MAX_OUTPUT_TOKENS,
    "top_k": 2**32 - 1,
    "seed": 2**64 - 1,
}
_NUMBERS = {"boost": limits.MAX_BOOST, "temperature": limits.MAX_TEMPERATURE, "top_p": 1.0}
_LISTS = {
    "phrases": limits.MAX_PHRASES,
    "vocabulary": limits.MAX_VOCABULARY_WORDS,
    "stop": limits.MAX_STOPS,
}


class Decoding(NamedTuple):
    """Settings for search and sampling. The model chooses any that is left at its default."""

    beam: int = 0  # 1 is greedy search
    alternatives: int = 0  # how many of the best answers to list, with their scores
    max_tokens: int = 0  # for each sentence of a translation, or after each prompt
    # For speech.
    phrases: Sequence[str] = ()  # to favour
    boost: float = 0.0  # the log-probability that each word of a phrase gains
    vocabulary: Sequence[str] = ()  # the only words to write, beside those of the phrases
    # For a language model.
    temperature: float = 1.0  # 0 always takes the likeliest token
    top_k: int = 0  # sample from this many of the likeliest tokens; 0 for all
    top_p: float = 1.0  # and of those, from the fewest that have this share of the probability
    stop: Sequence[str] = ()  # end the text before any of these
    seed: int = 0
    score_only: bool = False  # score the input, and write nothing

    def checked(self) -> "Decoding":
        """Validate the settings, and return them in a hashable form."""
        if self is DEFAULT_DECODING:
            return self
        for name, limit in _WHOLE_NUMBERS.items():
            if not isinstance(value := getattr(self, name), int) or value < 0:
                raise BadInput(f"{name} is a whole number, not {value!r}")
            if value > limit:
                raise TooLarge(f"{name} is {value}; the limit is {limit}")
        for name, most in _NUMBERS.items():
            if not isinstance(value := getattr(self, name), int | float) or not 0 <= value <= most:
                raise BadInput(f"{name} is a number from 0 to {most:g}, not {value!r}")
        lists = {name: _texts(name, getattr(self, name), most) for name, most in _LISTS.items()}
        if "" in lists["stop"]:
            raise BadInput("a stop string cannot be empty")
        return self._replace(**lists, score_only=bool(self.score_only))  # type: ignore[arg-type]

    def only(self, model: str, *taken: str) -> None:
        """Refuse any setting but those `taken`. `model` is the subject of the error message."""
        if self is not DEFAULT_DECODING:
            for name, value, usual in zip(self._fields, self, DEFAULT_DECODING, strict=True):
                if value != usual and name not in taken:
                    raise BadInput(f"{model} takes no {name}")

    def width(self, usual: int) -> int:
        """Return the beam width to search with, for a model whose own is `usual`."""
        beam = self.beam or max(usual, self.alternatives)
        if self.alternatives > beam:
            raise BadInput(f"a beam of {beam} cannot give {self.alternatives} alternatives")
        return beam


DEFAULT_DECODING = Decoding()


def _texts(name: str, texts: Sequence[str], limit: int) -> tuple[str, ...]:
    """Validate a setting that is a list of at most `limit` strings."""
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise BadInput(f"{name} is a list of str, not {texts!r:.60}")
    if len(texts) > limit:
        raise TooLarge(f"{name} has {len(texts):,} entries; the limit is {limit:,}")
    size = sum(map(len, texts))
    if size > limits.MAX_LIST_CHARS or max(map(len, texts), default=0) > limits.MAX_PHRASE_CHARS:
        raise TooLarge(
            f"{name} may have {limits.MAX_PHRASE_CHARS} characters in an entry, and "
            f"{limits.MAX_LIST_CHARS:,} in all"
        )
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise BadInput(f"{name} has a lone surrogate") from None
    return tuple(texts)
