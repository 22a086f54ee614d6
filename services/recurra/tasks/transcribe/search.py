"""The search stage of a recogniser: from an acoustic model's output to utterances."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from recurra.api.decoding import Decoding
from recurra.audio.framing import Segment
from recurra.kinds.utterances import Utterance
from recurra.tasks.transcribe.acoustic import AcousticOutput


class Decoder(Protocol):
    """A search under one set of options. Streams with those options share it."""

    def partial_results(self, current: Any) -> tuple[Utterance, ...]:
        """Return the best text so far as a partial result, or nothing if there is no text."""


DecoderT = TypeVar("DecoderT", bound=Decoder)


class Searches(NamedTuple, Generic[DecoderT]):
    """The searches of a batch, by stream. All but `decoders` are updated in place."""

    decoders: Sequence[DecoderT]
    current: list[Any]  # the search's immutable state, which is None at first and after a flush
    partials: list[tuple[Utterance, ...]]
    finals: list[list[Utterance]]


class Search(ABC, Generic[DecoderT]):
    """Searches and endpoints the streams of one model."""

    @abstractmethod
    def decoder(self, decoding: Decoding) -> DecoderT:
        """Build the decoder for a stream's options, or refuse those that the model cannot take."""

    @abstractmethod
    def decode(
        self, output: AcousticOutput, segments: list[Segment], searches: Searches[DecoderT]
    ) -> None:
        """Search the acoustic model's output for the segments."""

    @abstractmethod
    def parse(self, saved: object, decoder: DecoderT, steps: int) -> Any:
        """Rebuild a search's state from a checkpoint's JSON value, made after `steps` were output.

        Raises `ValueError` unless the search could go on from it.
        """
