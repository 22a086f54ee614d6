"""What a server's client and a local store both offer, so that callers need not care which."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from recurra.core.chunks import Chunk, Data, checked_cost
from recurra.core.decoding import MODELS_CHOICE, Decoding
from recurra.core.errors import BadInput
from recurra.core.results import ModelInfo, Result, Update

# The size of one request. It is far below the message limit even at 4 bytes a character.
_REQUEST_INPUTS = 512
REQUEST_COST = 262_144


class Predictor(Protocol):
    def models(self) -> list[ModelInfo]: ...

    def model(self, model: str) -> ModelInfo: ...

    def predict_many(
        self, model: str, inputs: Iterable[Data], *, decoding: Decoding = MODELS_CHOICE
    ) -> list[Result]: ...

    def stream(
        self,
        model: str,
        chunks: Iterable[Chunk],
        *,
        finals_only: bool = False,
        decoding: Decoding = MODELS_CHOICE,
    ) -> Iterator[Update]: ...


def requests(inputs: Iterable[Data]) -> Iterator[tuple[list[Data], bool]]:
    """Group inputs into requests, each with whether it fits a message. One that does not is a
    single input."""
    if isinstance(inputs, str):
        raise BadInput("predict_many takes a list of inputs; use predict for one text")
    group: list[Data] = []
    total = 0
    for data in inputs:
        size = checked_cost(data)
        if group and (total + size > REQUEST_COST or len(group) == _REQUEST_INPUTS):
            yield group, total <= REQUEST_COST
            group, total = [], 0
        group.append(data)
        total += size
    if group:
        yield group, total <= REQUEST_COST
