"""How a caller wants text to be searched for."""

from collections.abc import Sequence
from typing import NamedTuple

from recurra.core import limits
from recurra.core.errors import BadInput, TooLarge


class Decoding(NamedTuple):
    """0 leaves a setting to the model."""

    beam: int = 0  # 1 is greedy search
    alternatives: int = 0  # how many of the best answers to list, with their scores
    max_tokens: int = 0  # for each sentence of a translation
    # The rest are for speech.
    phrases: Sequence[str] = ()  # to favour
    boost: float = 0.0  # the log-probability that each word of a phrase gains
    vocabulary: Sequence[str] = ()  # the only words to write, beside those of the phrases

    def checked(self) -> "Decoding":
        """The same settings, valid and hashable."""
        most = limits.MAX_BEAM, limits.MAX_BEAM, limits.MAX_OUTPUT_TOKENS
        for name, value, limit in zip(self._fields, self, most, strict=False):
            if not isinstance(value, int) or value < 0:
                raise BadInput(f"{name} is a whole number, not {value!r}")
            if value > limit:
                raise TooLarge(f"{name} is {value}; the limit is {limit}")
        if self[3:] == MODELS_CHOICE[3:]:
            return self
        if not isinstance(self.boost, int | float) or not 0 <= self.boost <= limits.MAX_BOOST:
            raise BadInput(f"boost is a number from 0 to {limits.MAX_BOOST:g}, not {self.boost!r}")
        return self._replace(
            phrases=_texts("phrases", self.phrases, limits.MAX_PHRASES),
            vocabulary=_texts("vocabulary", self.vocabulary, limits.MAX_VOCABULARY_WORDS),
        )

    def width(self, usual: int) -> int:
        """The beam to search with, for a model whose own is `usual`."""
        beam = self.beam or max(usual, self.alternatives)
        if self.alternatives > beam:
            raise BadInput(f"a beam of {beam} cannot give {self.alternatives} alternatives")
        return beam


MODELS_CHOICE = Decoding()


def _texts(name: str, texts: Sequence[str], limit: int) -> tuple[str, ...]:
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
    return tuple(texts)
