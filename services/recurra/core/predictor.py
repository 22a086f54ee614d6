"""What a server's client and a local store both offer, so that callers need not care which."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from recurra.core.audio import Audio, AudioFormat
from recurra.core.chunks import Arrays, Data, Sent, checked_cost, packed
from recurra.core.decoding import MODELS_CHOICE, Decoding
from recurra.core.errors import BadInput, RecurraError
from recurra.core.image import Image
from recurra.core.recording import Allowance, Recording
from recurra.core.results import ModelInfo, Result, Update
from recurra.core.tensors import Tensors

# The size of one request. It is below the message limit at 4 bytes a character, and at this many
# bytes of audio to the unit.
_REQUEST_INPUTS = 512
REQUEST_SIZE = 262_144
AUDIO_BYTES_A_SIZE = 8


class Predictor(Protocol):
    def models(self) -> list[ModelInfo]: ...

    def model(self, model: str) -> ModelInfo: ...

    def predict_many(
        self, model: str, inputs: Iterable[Data], *, decoding: Decoding = MODELS_CHOICE
    ) -> list[Result]: ...

    def stream(
        self,
        model: str,
        chunks: Iterable[Sent],
        *,
        finals_only: bool = False,
        decoding: Decoding = MODELS_CHOICE,
        audio: AudioFormat | None = None,
    ) -> Iterator[Update]: ...


class Request(NamedTuple):
    inputs: list[Data]
    first: int  # how many inputs came before
    fits: bool  # in a message; if not, it is a single input

    def as_stream(self) -> tuple[Iterable[Sent], AudioFormat | None]:
        (data,) = self.inputs
        if not isinstance(data, Audio):
            return [data], None
        recording = Recording(data, Allowance())
        return recording.blocks(), recording.format

    def blame(self, error: RecurraError) -> RecurraError:
        """An error about "input N" of this request, as the caller knows that input."""

        def known_as(match: re.Match[str]) -> str:
            name = getattr(self.inputs[int(match[1]) - 1], "name", "")
            return f"{name or f'input {self.first + int(match[1])}'}:"

        return type(error)(re.sub(r"^input (\d+):", known_as, str(error)))


def requests(inputs: Iterable[Data | Arrays]) -> Iterator[Request]:
    """Group inputs into requests."""
    if isinstance(inputs, str | Audio | Image | Tensors | dict):
        raise BadInput("predict_many takes a list of inputs; use predict for one")
    group: list[Data] = []
    first = total = 0
    for data in map(packed, inputs):
        size = _size(data)
        if group and (total + size > REQUEST_SIZE or len(group) == _REQUEST_INPUTS):
            yield Request(group, first, total <= REQUEST_SIZE)
            group, first, total = [], first + len(group), 0
        group.append(data)
        total += size
    if group:
        yield Request(group, first, total <= REQUEST_SIZE)


def _size(data: Data) -> int:
    if isinstance(data, bytes):
        raise BadInput("give a file's bytes as Audio(data) or Image(data)")
    if isinstance(data, Image):
        return 1 + len(data.data) // AUDIO_BYTES_A_SIZE
    if isinstance(data, Tensors):
        return checked_cost(data) + len(data.data) // AUDIO_BYTES_A_SIZE
    if not isinstance(data, Audio):
        return checked_cost(data)
    allowance = Allowance()
    if Recording(data, allowance).frames is None:  # it may need a request's whole allowance
        return max(len(data.data) // AUDIO_BYTES_A_SIZE, REQUEST_SIZE)
    return 1 + max(len(data.data) // AUDIO_BYTES_A_SIZE, int(allowance.share * REQUEST_SIZE))
