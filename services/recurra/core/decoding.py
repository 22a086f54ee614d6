"""How a caller wants text to be searched for."""

from typing import NamedTuple

from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_BEAM, MAX_OUTPUT_TOKENS


class Decoding(NamedTuple):
    """0 leaves a setting to the model."""

    beam: int = 0  # 1 is greedy search
    alternatives: int = 0  # how many of the best answers to list, with their scores
    max_tokens: int = 0  # for each sentence

    def checked(self) -> "Decoding":
        limits = MAX_BEAM, MAX_BEAM, MAX_OUTPUT_TOKENS
        for name, value, limit in zip(self._fields, self, limits, strict=True):
            if not isinstance(value, int) or value < 0:
                raise BadInput(f"{name} is a whole number, not {value!r}")
            if value > limit:
                raise TooLarge(f"{name} is {value}; the limit is {limit}")
        return self


MODELS_CHOICE = Decoding()
