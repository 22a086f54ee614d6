"""The client's side of `Multiplex`, with no I/O: credit, sorting replies, and resuming.

The sync and asyncio clients add only their way of connecting and waiting.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import count, repeat
from typing import Any, TypeVar

from recurra.client.pending_requests import Config, Drafts
from recurra.client.replay import Replay
from recurra.client.retry import FIRST_PATIENCE_S, Backoff, is_loss
from recurra.core.errors import BadInput, RecurraError, Unavailable
from recurra.core.limits import HEARTBEAT_S, MAX_WORD_CHARS, STREAM_CREDIT
from recurra.kinds.chunks import FLUSH, Chunk, as_chunk, checked_cost, cost, split
from recurra.kinds.image import Image
from recurra.kinds.results import Update, standing_partial
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results import read_finals, read_guesses
from recurra.wire.status import error_of

# With several connections in flight, the server works on one while the client works on another.
_STREAMS_BEFORE_SPREADING = 128
_MAX_CONNECTIONS = 4
_PIECE_COST = STREAM_CREDIT // 4
TICK_S = HEARTBEAT_S / 2
_SILENT_TICKS = 5  # after which a server counts as gone
# A stream fails once this many servers in a row are lost with the same input of its unanswered, as
# that input may be the cause. At two, a call that brought down two replicas would take every
# stream that had fled from the first to the second with it.
_MOST_SERVERS_LOST = 3


class Mux:
    """The streams that share one `Multiplex` call, and then the calls that replace it."""

    def __init__(self, wake_writer: Callable[[], object], resume_timeout_s: float) -> None:
        self.streams: dict[int, BaseStream] = {}
        self.drafts = Drafts(wake_writer)
        self.error: RecurraError | None = None
        self.calls_lost = 0
        self.resumes = resume_timeout_s > 0
        self._wake_writer, self._resume_timeout_s = wake_writer, resume_timeout_s
        self._ids = count(1)
        self._backoff = Backoff(min(FIRST_PATIENCE_S, resume_timeout_s))
        self._ever_heard = self._heard = self._leaving = False  # the last two, on this call
        self._silent_ticks = 0
        self._parts: list[bytes] = []  # of a large checkpoint that is arriving

    def add(self, stream: "BaseStream") -> int:
        stream_id = next(self._ids)
        self.streams[stream_id] = stream
        return stream_id

    def receive(self, response: pb.MultiplexResponse) -> None:
        self._heard, self._silent_ticks = True, 0
        find = self.streams.get  # a stream that we have cancelled may still be mentioned
        for group in response.opened:
            for stream in filter(None, map(find, group.streams)):
                stream._admit(group.config.model)
        finals, guesses = read_finals(response), read_guesses(response) or repeat(None)
        answered, passages = map(find, response.streams[:]), response.HasField("passages")
        for known, credit, final, new in zip(
            answered, response.credits[:], finals, guesses, strict=False
        ):
            if known is None:
                continue
            if known._replaying:  # input that was answered before, and has had its credit
                again = min(credit, known._replaying)
                known._replaying, credit = known._replaying - again, credit - again
                if not (credit or final):
                    continue
            if passages:
                known._replay.note_passages(final)
            elif final:
                known._replay.delivered += len(final)
                known._replay.last_final = final[-1]
            known._guess = guess = standing_partial(known._guess, final, new)
            known._updates.append((tuple.__new__(Update, (final, guess)), credit))
            known._wake()
        for checkpoint in response.checkpoints:
            if saved := find(checkpoint.stream):
                saved._replay.advance(checkpoint.position, [checkpoint.data])
        if response.HasField("checkpoint_part"):
            self._take_part(response.checkpoint_part)
        self._leaving |= response.leaving
        for stream in filter(None, map(find, response.closed)):
            stream._end(None)
        for failure in response.failures:
            if failed := find(failure.stream):
                failed._end(error_of(failure.code, failure.message))

    def _take_part(self, part: pb.CheckpointPart) -> None:
        self._parts.append(part.data)
        if part.last:
            parts, self._parts = self._parts, []
            if stream := self.streams.get(part.stream):
                stream._replay.advance(part.position, parts)

    def gone_quiet(self) -> bool:
        """Call it every `TICK_S`. A frozen server, or one behind a proxy whose machine has died,
        gives no error."""
        self._silent_ticks = self._silent_ticks + 1 if self.streams and self.resumes else 0
        return self._silent_ticks > _SILENT_TICKS

    def lost(self, error: RecurraError) -> float | None:
        """The call has ended. Gives the wait before the next, for which every stream is drafted
        afresh, or None if the streams are over."""
        if self._silent_ticks > _SILENT_TICKS:
            error = Unavailable(f"the server has said nothing for {_SILENT_TICKS * TICK_S:g} s")
        if self._heard:
            self._backoff, self._ever_heard = Backoff(self._resume_timeout_s), True
        self.calls_lost += 1
        for stream in list(self.streams.values()) if self.resumes else ():
            if reason := stream._cannot_resume(server_died=self._heard and not self._leaving):
                stream._end(Unavailable(f"{error}; {reason}"))
        self._heard, self._leaving, self._silent_ticks, self._parts = False, False, 0, []
        worth_it = self.streams and not self.error
        delay_s = self._backoff.delay_s() if worth_it and is_loss(error, self._ever_heard) else None
        if delay_s is None:
            self.fail(error)
            return None
        self.drafts.clear()
        for stream in self.streams.values():
            stream._reopen()
        return delay_s

    def fail(self, error: RecurraError) -> None:
        """End every stream."""
        self.error = self.error or error
        for stream in list(self.streams.values()):
            stream._end(self.error)
        self._wake_writer()


class BaseStream:
    """A stream's books. Credit comes back as its updates are read, so an unread one stalls."""

    def __init__(self, mux: Mux, config: Config) -> None:
        checked_cost(config.model)
        self.model = ""
        """NAME@VERSION."""
        self.pending = 0
        """The cost of the input whose answer has not been read. 0 when the stream has caught up."""
        self._mux, self._put = mux, mux.drafts.put
        settings = config.settings.checked()._replace(resumable=mux.resumes)
        self._config = Config(config.model, settings)
        self._updates: deque[tuple[Update, int]] = deque()
        self._guess: list[Any] = []
        self._closed = self._ended = False
        self._error: RecurraError | None = None
        self._replay, self._replaying = Replay(), 0
        self._admitted = False  # on the present call; it sends no input until then
        self._servers_lost = 0  # in a row, while its answers stood at `_stuck_at`
        self._stuck_at = -1
        self._id = mux.add(self)
        mux.drafts.open(self._id, self._config, None)

    def _wake(self) -> None:
        """Rouse whoever waits on this stream."""
        raise NotImplementedError

    def _is_open(self) -> bool:
        if self._error and not self.model:
            raise self._error
        return bool(self.model)

    def _pieces(self, chunk: Any) -> Sequence[tuple[Chunk, int]]:
        if type(chunk) is bytes and self._config.settings.audio is None:
            raise BadInput(
                "bytes are audio, and the stream has no audio format; or use Image(data)"
            )
        size = checked_cost(chunk := as_chunk(chunk) if type(chunk) in (dict, Image) else chunk)
        if size <= MAX_WORD_CHARS:
            return ((chunk, size),)
        return [(piece, cost(piece)) for piece in split(chunk, _PIECE_COST)]

    def _try_send(self, chunk: Chunk, size: int) -> bool:
        if self._closed or self._ended:
            raise self._error or BadInput("the stream is closed, and takes no more input")
        if self.pending + size > STREAM_CREDIT:
            return False
        self.pending += size
        if self._mux.resumes:
            self._replay.add(chunk, size)
        if self._admitted:
            self._put(self._id, chunk, size)
        return True

    def _take(self) -> Update | None:
        """The next update, or None after the last. Call it when there is one or the stream has
        ended."""
        if self._updates:
            update, credit = self._updates.popleft()
            self.pending -= credit
            self._wake()
            return update
        if self._error:
            raise self._error
        return None

    def _unanswered(self) -> int:
        return self.pending - sum([credit for _, credit in self._updates])

    def _answered(self) -> int:
        """The cost of all the input that any server has answered."""
        return self._replay.sent + self._closed - self._unanswered()

    def _cannot_resume(self, server_died: bool) -> str:
        """Note that the call was lost, and give the reason if the stream must end with it."""
        if server_died and (self._unanswered() or not self._admitted):
            mark = self._answered() + self._replay.delivered
            self._servers_lost = self._servers_lost + 1 if mark == self._stuck_at else 1
            self._stuck_at = mark
        if self._servers_lost >= _MOST_SERVERS_LOST:
            return (
                f"{self._servers_lost} servers in a row were lost with the same input unanswered, "
                "so it is sent to no more"
            )
        if not self._replay.complete:
            return "more input had passed with no checkpoint than a client keeps to replay"
        return ""

    def _reopen(self) -> None:
        """Ask the next server for the stream, on the same version and from its last checkpoint."""
        replay, drafts, resume = self._replay, self._mux.drafts, None
        self._admitted = False
        if self.model:
            progress = pb.Progress(**replay.progress._asdict())
            resume = pb.Resume(delivered=replay.delivered, progress=progress)
            if len(replay.checkpoint) == 1:
                resume.checkpoint = replay.checkpoint[0]
            else:
                for part in replay.checkpoint:
                    drafts.checkpoint_part(self._id, part)
        drafts.open(
            self._id, Config(self.model or self._config.model, self._config.settings), resume
        )

    def _admit(self, model: str) -> None:
        """Send the input since the checkpoint, now that a server has opened the stream.

        Input that came with the open could bring a server down before it had said anything, which
        would look like a failure to connect, and be tried again everywhere.
        """
        self.model, self._admitted = model, True
        for chunk in self._replay.chunks:
            self._put(self._id, chunk, cost(chunk))
        if self._closed:
            self._mux.drafts.mark(self._id, pb.CHUNK_KIND_CLOSE)
        self._replaying = self._answered() - self._replay.position
        self._wake()

    def _close(self) -> None:
        if not (self._closed or self._ended):
            self._closed = True
            self.pending += cost(FLUSH)
            if self._admitted:
                self._mux.drafts.mark(self._id, pb.CHUNK_KIND_CLOSE)

    def _cancel(self, error: RecurraError | None = None) -> None:
        if not self._ended:
            self._mux.drafts.mark(self._id, pb.CHUNK_KIND_CANCEL)
            self._end(error)

    def _end(self, error: RecurraError | None) -> None:
        self._ended, self._error, self._replay = True, error, Replay()
        del self._mux.streams[self._id]
        self._wake()


M = TypeVar("M", bound=Mux)


def choose(calls: list[M], start: Callable[[], M]) -> M:
    """The call for a new stream, started and added to `calls` if need be."""
    calls[:] = [call for call in calls if call.error is None]
    emptiest = min(calls, key=lambda call: len(call.streams), default=None)
    if emptiest is None or (
        len(emptiest.streams) >= _STREAMS_BEFORE_SPREADING and len(calls) < _MAX_CONNECTIONS
    ):
        calls.append(emptiest := start())
    return emptiest
