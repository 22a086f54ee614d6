"""The interface that `Client` and `Local` share, and how both group inputs into requests."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.api.model_info import ModelInfo
from recurra.core.errors import INPUT_ERRORS, BadInput, RecurraError
from recurra.core.recording import Allowance, AudioFormat, Recording
from recurra.kinds.base import REQUEST_SIZE
from recurra.kinds.chunks import Arrays, Data, Sent, kind_of_input, packed
from recurra.kinds.results import Result, Update

_REQUEST_INPUTS = 512


class Predictor(Protocol):
    """Runs models, on a server or in this process."""

    def models(self) -> list[ModelInfo]:
        """Describe the live version of every model."""

    def model(self, model: str) -> ModelInfo:
        """Load a model and describe it."""

    def predict_many(
        self, model: str, inputs: Iterable[Data], *, decoding: Decoding = DEFAULT_DECODING
    ) -> list[Result]:
        """Answer whole inputs, in order."""

    def stream(
        self,
        model: str,
        chunks: Iterable[Sent],
        *,
        finals_only: bool = False,
        decoding: Decoding = DEFAULT_DECODING,
        audio: AudioFormat | None = None,
    ) -> Iterator[Update]:
        """Send chunks as they come, and yield updates."""


class Request(NamedTuple):
    """The inputs of one `Predict` request."""

    inputs: list[Data]
    first: int  # how many inputs came before
    fits: bool  # in a message; if not, it is a single input, which must be streamed

    def as_stream(self) -> tuple[Iterable[Sent], AudioFormat | None]:
        """Return the chunks and audio format with which to stream an input that does not fit."""
        data: Any = self.inputs[0]
        prepared = kind_of_input(data).prepare(data, Allowance())
        if isinstance(prepared, Recording):
            return prepared.blocks(), prepared.format
        return [data], None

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
    """Validate inputs, and group them into requests that each fit in a message."""
    # `Audio`, `Image` and `Tensors` are named tuples, and so would pass for lists of inputs.
    if isinstance(inputs, str | dict) or hasattr(inputs, "_fields"):
        raise BadInput("predict_many takes a list of inputs; use predict for one")
    group: list[Data] = []
    first = total = 0
    for index, given in enumerate(inputs):
        try:
            data = packed(given)
            size = kind_of_input(data).request_size(data)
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
    """Return the name of the file that an input was read from, if it has one."""
    return str(getattr(data, "name", "")) if isinstance(data, tuple) else ""
