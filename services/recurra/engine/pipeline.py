"""The interface between the engine and a task, and the work budgets of an engine step."""

import base64
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

from typing_extensions import TypeVar

from recurra.api.config import StreamConfig
from recurra.kinds.audio import AUDIO
from recurra.kinds.base import InputKind
from recurra.kinds.chunks import Chunk, Data
from recurra.kinds.columns import Columns
from recurra.kinds.signature import Signature
from recurra.kinds.text import TEXT
from recurra.runtime.arena import Arena, State

SLICE_WORK = 2048
"""The most work that one stream's new input may bring to an engine step, unless it is one chunk."""
MAX_BATCH_WORK = 16 * SLICE_WORK
MAX_BATCH_STREAMS = 256
STREAM_WORK = MAX_BATCH_WORK // MAX_BATCH_STREAMS
"""Each stream's share of a full batch."""
WORD_WORK = 4
"""The work of running a network on one word."""
ALWAYS_ESTIMATE = -1
"""The `estimate_above` of a pipeline in which even an empty chunk can cause much work."""

CodecStateT = TypeVar("CodecStateT", default=Any)
"""The type of a pipeline's codec state. The engine, which never looks inside one, omits it."""

to_json = json.JSONEncoder(
    ensure_ascii=False,
    check_circular=False,
    separators=(",", ":"),
    default=lambda data: base64.urlsafe_b64encode(data).decode(),
).encode


class StepOutput(NamedTuple, Generic[CodecStateT]):
    """The results and new state of one batch. Nothing changes until the engine applies it."""

    final: Columns  # the final results, which never change afterwards
    codec_states: list[CodecStateT]  # one for each stream
    rows: Sequence[int] = ()  # the arena rows that `state` replaces
    state: State | None = None
    # Whether each stream has more output to decode. Such a stream gets steps with no new input.
    is_decoding: Sequence[bool] = ()


class Pipeline(ABC, Generic[CodecStateT]):
    """Turns the chunks of many streams into results, with a task's codec and graphs.

    A stream's whole state is its arena row (the recurrent state) and its *codec state*: what pre-
    and postprocessing hold between chunks, such as half a word. A codec state is immutable and
    serialisable, so a failed batch leaves no trace, and a stream can be saved between any two
    batches. A pipeline may cache work by row, but must also run without that cache.
    """

    state_size: int = 0  # the width of an arena row
    start: CodecStateT = None  # type: ignore[assignment]  # what `begin` returns by default
    labels: Sequence[str] = ()
    input_kind: InputKind = TEXT
    signature: Signature | None = None  # set if its tensors are all fixed, as Open Inference needs
    sample: Data = "A first try."  # an input for warming the model up
    marks_spans: bool = False  # whether its labels are those of entities
    budget_multiplier: int = 1  # scales the work budgets, for a model that is cheap to run
    # Input that costs no more than this is scheduled by its cost, with no call to `estimate_work`.
    estimate_above: float = math.inf
    gives_partials: bool = False  # whether it implements `partial_results`
    partials_are_cheap: bool = False  # if so, they are computed even under load

    @property
    def takes_audio(self) -> bool:
        return self.input_kind is AUDIO

    def begin(self, config: StreamConfig) -> CodecStateT:
        """Return a new stream's codec state, or refuse settings that this model does not take."""
        config.decoding.only("this model writes no text, so it")
        return self.start

    def estimate_work(
        self, codec_state: CodecStateT, chunks: list[Chunk], cost: int
    ) -> tuple[int, int]:
        """Estimate what a stream would add to an engine step, in units of one character of text.

        `cost` is the protocol's measure of `chunks`, which clients compute too, so it knows nothing
        of the model. The chunks are unchecked, and this must not raise.

        Returns the work of the chunks themselves, which is at least their cost and adds up over
        chunks; and the overhead, which a shorter slice would not spread out, such as running the
        network on input that the stream has held back.
        """
        return cost, 0

    def release(self, row: int) -> None:
        """Cancel and free any cached work for the stream in `row`, which has ended."""

    @abstractmethod
    def advance(
        self,
        arena: Arena,
        rows: list[int],
        codec_states: list[CodecStateT],
        inputs: list[list[Chunk]],
    ) -> StepOutput[CodecStateT]:
        """Run one batch, given each stream's arena row, codec state and new chunks.

        It must not write to the arena, and its results must not depend on how the input was
        chunked.
        """

    def partial_results(self, codec_states: list[CodecStateT]) -> Columns:
        """Compute a partial result for the input that each stream has not yet finalised."""
        raise NotImplementedError

    def can_save(self, codec_state: CodecStateT) -> bool:
        """Return whether a checkpoint of this state is worth sending to a client that can replay.

        `Step` has no replay, and saves any stream that has finished decoding.
        """
        return True

    def dump_codec_state(self, codec_state: CodecStateT) -> bytes:
        """Serialise a codec state for a checkpoint. What `begin` sets up may be left out."""
        return to_json(codec_state).encode()

    @abstractmethod
    def parse_codec_state(self, data: bytes, fresh: CodecStateT) -> CodecStateT:
        """Rebuild a codec state from an untrusted dump and the `fresh` state that `begin` gave.

        Raises `ValueError` unless a stream could have reached that state.
        """
