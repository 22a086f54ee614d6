"""The engine's records of models, calls and streams, and what it answers."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from recurra.api.config import StreamConfig
from recurra.api.model_info import ModelInfo
from recurra.core.errors import RecurraError
from recurra.core.limits import STREAM_CREDIT
from recurra.engine.admission import Permits
from recurra.engine.overlap import Overlap
from recurra.engine.pipeline import Pipeline
from recurra.kinds.chunks import Chunk, Mark
from recurra.kinds.columns import Columns
from recurra.kinds.tokens import Token
from recurra.runtime.arena import Arena

# A call with this many replies unsent gets no more turns, and with this much input unanswered
# (in cost) should be given no more.
_MAX_UNSENT = 4
_MAX_UNANSWERED = 1 << 20
UNLIMITED = 1 << 62  # more cost or output than any stream reaches


@dataclass(frozen=True, eq=False)
class Model:
    """A loaded version. A stream holds it for life, so its state meets no other weights."""

    info: ModelInfo
    digest: bytes
    pipeline: Pipeline
    arena: Arena

    @property
    def state_bytes(self) -> int:
        """The size of one stream's recurrent state."""
        return 4 * self.arena.state_size


class Checkpoint(NamedTuple):
    id: int
    position: int  # the cost of the input that it covers
    data: bytes


class Reply(NamedTuple):
    """One turn's results for the streams of one call."""

    ids: list[int]
    costs: list[int]  # of the input that each stream had answered
    final: Columns
    provisional: Columns | None  # None where no guess was made
    closed: list[int]
    checkpoints: Sequence[Checkpoint] = ()
    spans: bool = False  # whether the finals' labels mark entities


NO_NEWS = Reply([], [], Columns([], [[]] * len(Token._fields)), None, [])


class Failure(NamedTuple):
    """The end of one stream."""

    id: int
    error: RecurraError


class Opened(NamedTuple):
    ids: list[int]
    model: Model
    checkpoints: Sequence[Checkpoint] = ()


class Call:
    """One client's streams. Their ids mean nothing outside it."""

    __slots__ = ("outbox", "permits", "predict", "queues", "streams", "unanswered", "wake")

    def __init__(self, permits: Permits, wake: Callable[[], object], predict: bool) -> None:
        self.permits, self.predict = permits, predict
        self.wake = wake  # told whenever the outbox gains something
        self.streams: dict[int, Stream] = {}
        self.queues: dict[tuple[Model, bool], CallQueue] = {}
        self.outbox: deque[Reply | Failure | Opened] = deque()
        self.unanswered = 0

    def post(self, message: Reply | Failure | Opened) -> None:
        self.outbox.append(message)
        self.wake()

    @property
    def outbox_full(self) -> bool:
        return len(self.outbox) >= _MAX_UNSENT

    @property
    def wants_input(self) -> bool:
        return self.unanswered < _MAX_UNANSWERED and len(self.outbox) < _MAX_UNSENT


class CallQueue:
    """The streams of one call that run alike, and so can share a reply."""

    __slots__ = (
        "budget_multiplier",
        "call",
        "model",
        "partials_due",
        "ready",
        "takes",
        "takes_audio",
        "wants_partials",
    )

    def __init__(self, call: Call, model: Model, wants_partials: bool) -> None:
        self.call, self.model, self.wants_partials = call, model, wants_partials
        self.takes_audio, self.budget_multiplier = (
            model.pipeline.takes_audio,
            model.pipeline.budget_multiplier,
        )
        self.takes = frozenset([Mark, *model.pipeline.takes.value[0]])
        self.ready: dict[Stream, None] = {}  # in order of arrival
        self.partials_due: dict[Stream, None] = {}  # their guess was skipped under load


class Stream:
    __slots__ = (
        "active_at",
        "closing",
        "codec_state",
        "config",
        "continue_on_error",
        "credit",
        "delivered",
        "id",
        "inbox",
        "is_decoding",
        "overlap",
        "owed",
        "position",
        "queue",
        "row",
        "save_after",
        "save_at",
        "save_delay_steps",
        "saved_at",
        "saved_when",
        "unanswered",
    )

    def __init__(
        self,
        stream_id: int,
        queue: CallQueue,
        row: int,
        config: StreamConfig,
        codec_state: Any,
        now: float,
    ) -> None:
        self.id, self.queue, self.config = stream_id, queue, config
        self.active_at = now  # when it last had a turn, or began to wait for one
        self.row = row
        self.codec_state = codec_state
        self.inbox: list[Chunk] = []
        self.unanswered = 0  # the inbox's cost
        self.closing = False
        self.continue_on_error = (
            False  # a turn that fails is reported, and it goes on as if that had not come
        )
        self.is_decoding = False  # on input already taken; it takes no more until that is answered
        self.owed = 0  # the cost of that input
        self.credit = STREAM_CREDIT  # the most that `unanswered` may be, when it is multiplexed
        self.position = 0  # the cost of all the input answered
        self.delivered = 0  # the `output_size` of all the finals made
        self.overlap: Overlap | None = None  # coming output that its client had before it resumed
        self.saved_at = 0  # the position of its last checkpoint
        self.saved_when = now
        self.save_at = self.save_after = UNLIMITED  # the position and output that make one due
        self.save_delay_steps = 0  # how many more engine steps a due checkpoint is put off for
