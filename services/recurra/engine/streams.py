"""The engine's records of models, calls and streams, and the messages that it sends back."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recurra.api.config import StreamConfig
from recurra.api.model_info import ModelInfo
from recurra.core.errors import RecurraError
from recurra.core.limits import STREAM_CREDIT
from recurra.engine.admission import Permits
from recurra.engine.pipeline import MAX_BATCH_STREAMS, SLICE_WORK, Pipeline
from recurra.kinds.base import Overlap
from recurra.kinds.chunks import Chunk, cost_functions
from recurra.kinds.columns import Columns
from recurra.kinds.tokens import Token
from recurra.runtime.arena import Arena

# Backpressure. A call with this many unsent replies is left out of batches, and one with this much
# unanswered input (in cost) is not read from.
_MAX_UNSENT = 4
_MAX_UNANSWERED = 1 << 20
_MAX_BATCH_STATE_FLOATS = 2**24  # each stream's recurrent state is copied in and out at every step
UNLIMITED = 1 << 62  # more cost or output than any stream reaches


@dataclass(frozen=True, eq=False)
class Model:
    """A loaded model version.

    A stream keeps the same one for life, so its state never meets other weights.
    """

    info: ModelInfo
    digest: bytes  # identifies the weights and recipe, so that a checkpoint is tied to them
    pipeline: Pipeline
    arena: Arena

    @property
    def state_bytes(self) -> int:
        """The size of one stream's recurrent state."""
        return 4 * self.arena.state_size


class Checkpoint(NamedTuple):
    """One stream's serialised state, from which its client can resume it."""

    id: int
    position: int  # the cost of the input that it covers
    data: bytes


class Reply(NamedTuple):
    """The results of one engine step for the streams of one queue."""

    ids: list[int]
    costs: list[int]  # for each stream, the cost of the input that this reply answers
    final: Columns
    provisional: Columns | None  # partial results; None if they were not computed at this step
    closed: list[int]  # the streams that this reply ends
    checkpoints: Sequence[Checkpoint] = ()
    spans: bool = False  # whether the final results' labels mark entities


NO_NEWS = Reply([], [], Columns([], [[]] * len(Token._fields)), None, [])
"""A reply with no results, which serves as a heartbeat or carries checkpoints."""


class Failure(NamedTuple):
    """An error on one stream, which ends it unless it has `continue_on_error`."""

    id: int
    error: RecurraError


class Opened(NamedTuple):
    """An acknowledgement that streams have opened, with the model version that they got."""

    ids: list[int]
    model: Model
    checkpoints: Sequence[Checkpoint] = ()


@dataclass(slots=True, eq=False)
class Call:
    """The streams of one client call, and its unsent messages. Stream ids are local to it."""

    permits: Permits
    wake: Callable[[], object]  # called whenever the outbox gains a message
    predict: bool  # whether it is a `Predict` call
    streams: dict[int, "Stream"] = field(default_factory=dict)
    # Keyed by the model, and by whether the streams want partial results.
    queues: dict[tuple[Model, bool], "CallQueue"] = field(default_factory=dict)
    outbox: deque[Reply | Failure | Opened] = field(default_factory=deque)
    unanswered: int = 0  # the cost of the input that its streams have queued

    def post(self, message: Reply | Failure | Opened) -> None:
        """Add a message to the outbox, and wake whoever sends it."""
        self.outbox.append(message)
        self.wake()

    @property
    def outbox_full(self) -> bool:
        """Whether the client is so far behind in reading that its streams must pause."""
        return len(self.outbox) >= _MAX_UNSENT

    @property
    def wants_input(self) -> bool:
        """Whether there is room to read another request from the client."""
        return self.unanswered < _MAX_UNANSWERED and len(self.outbox) < _MAX_UNSENT


class CallQueue:
    """A per-call queue, which is the unit that the scheduler rotates over.

    It holds the streams of one call that use the same model and agree on partial results, and so
    can share a reply.
    """

    def __init__(self, call: Call, model: Model, wants_partials: bool) -> None:
        self.call, self.model, self.wants_partials = call, model, wants_partials
        self.cost_of = cost_functions(model.pipeline.input_kind)  # by accepted type of chunk
        # Both are ordered sets, oldest first.
        self.ready: dict[Stream, None] = {}  # the streams that need an engine step
        self.partials_due: dict[Stream, None] = {}  # their partial result was skipped under load
        # The scheduler reads the rest at every step, so it is worked out once.
        pipeline = model.pipeline
        self.is_live_audio = pipeline.takes_audio and not call.predict
        self.slice_work = SLICE_WORK * pipeline.budget_multiplier
        self.estimate_above = min(self.slice_work, pipeline.estimate_above)
        fitting = _MAX_BATCH_STATE_FLOATS // (pipeline.state_size or 1)
        self.max_batch_streams = min(MAX_BATCH_STREAMS, fitting or 1)


@dataclass(slots=True, eq=False)
class Stream:
    """One open stream: its state, its queued input, and how far it has been answered."""

    id: int
    queue: CallQueue
    row: int  # of the model's arena, which holds its recurrent state
    config: StreamConfig
    codec_state: Any  # of the pipeline's own type
    active_at: float  # when it was last in a batch, or began to wait for one

    inbox: list[Chunk] = field(default_factory=list)
    unanswered: int = 0  # the inbox's cost
    credit: int = STREAM_CREDIT  # the most that `unanswered` may be, when it is multiplexed
    closing: bool = False
    continue_on_error: bool = False  # input that fails is reported and skipped, and it stays open
    is_decoding: bool = False  # input already taken; it takes no more until that is answered
    decoding_cost: int = 0  # the cost of that input

    position: int = 0  # the cost of all the input answered
    delivered: int = 0  # the `output_size` of all its final results
    overlap: Overlap | None = None  # coming output that its client had before it resumed

    saved_position: int = 0  # `position` at its last checkpoint
    saved_time: float = 0.0
    # A checkpoint is due when `position` or `delivered` reaches its mark.
    save_at_position: int = UNLIMITED
    save_at_delivered: int = UNLIMITED
    save_delay_steps: int = 0  # how many more engine steps a due checkpoint is put off for
