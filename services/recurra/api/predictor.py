"""What a server's client and a local store both offer, so that callers need not care which."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from recurra.api.decoding import MODELS_CHOICE, Decoding
from recurra.api.model_info import ModelInfo
from recurra.core.errors import INPUT_ERRORS, BadInput, RecurraError
from recurra.core.recording import Allowance, Recording
from recurra.kinds.audio import Audio, AudioFormat
from recurra.kinds.chunks import Arrays, Data, Sent, checked_cost, packed
from recurra.kinds.image import Image
from recurra.kinds.results import Result, Update
from recurra.kinds.tensors import Tensors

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
        recording = Recording(data._replace(name=""), Allowance())
        return recording.blocks(), recording.format

    def blame(self, error: RecurraError) -> RecurraError:
        """Make an error about one of this request's inputs name it as the caller knows it."""
        index = error.index
        if index is None and isinstance(error, INPUT_ERRORS):
            if not self.fits:
                index = 0
            elif self.first:  # an older server sends no index, and counts within the request
                return type(error)(f"counting from input {self.first + 1}: {error}")
        if index is None or index >= len(self.inputs):
            return error
        return error.of_input(self.first + index, _name(self.inputs[index]))


def requests(inputs: Iterable[Data | Arrays]) -> Iterator[Request]:
    """Group inputs into requests."""
    if isinstance(inputs, str | Audio | Image | Tensors | dict):
        raise BadInput("predict_many takes a list of inputs; use predict for one")
    group: list[Data] = []
    first = total = 0
    for index, given in enumerate(inputs):
        try:
            size = _size(data := packed(given))
        except RecurraError as error:
            raise error.of_input(index, _name(given)) from None
        if group and (total + size > REQUEST_SIZE or len(group) == _REQUEST_INPUTS):
            yield Request(group, first, total <= REQUEST_SIZE)
            group, first, total = [], first + len(group), 0
        group.append(data)
        total += size
    if group:
        yield Request(group, first, total <= REQUEST_SIZE)


def _name(data: object) -> str:
    return data.name if isinstance(data, Audio | Image) else ""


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
    recording = Recording(data._replace(name=""), allowance)
    if recording.frames is None:  # it may need a request's whole allowance
        return max(len(data.data) // AUDIO_BYTES_A_SIZE, REQUEST_SIZE)
    return 1 + max(len(data.data) // AUDIO_BYTES_A_SIZE, int(allowance.share * REQUEST_SIZE))
