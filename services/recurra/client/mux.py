"""The client's side of the `Multiplex` RPC, with no I/O: routing responses, and resuming.

The blocking and asyncio clients each subclass `Mux` to add the connection and the waiting.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import count, repeat

from recurra.client.pending_requests import PendingRequests
from recurra.client.retry import FIRST_TIMEOUT_S, Backoff, is_connection_loss
from recurra.client.stream_state import StreamState
from recurra.core.errors import RecurraError, Unavailable
from recurra.core.limits import HEARTBEAT_S
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results import codec_of_response
from recurra.wire.status import error_of

TICK_S = HEARTBEAT_S / 2
"""How often a client's watchdog calls `Mux.tick`."""
_SILENT_TICKS = 5  # after which a server counts as gone


class Mux:
    """The streams that share one `Multiplex` call, and the calls that replace it when it is lost.

    Each has a connection of its own, so that a load balancer may send it to any replica.
    """

    lock: AbstractContextManager[object] = nullcontext()
    """Guards this object and its streams. Only the blocking client needs a real one."""

    def __init__(self, wake_writer: Callable[[], object], resume_timeout_s: float) -> None:
        self.streams: dict[int, StreamState] = {}
        self.requests = PendingRequests(wake_writer)
        self.error: RecurraError | None = None  # set once no further call will be made
        self.calls_lost = 0
        self.resumable = resume_timeout_s > 0
        self.orphaned = False  # set once the client is collected; the call ends with its streams
        self._wake_writer, self._resume_timeout_s = wake_writer, resume_timeout_s
        self._ids = count(1)
        self._backoff = Backoff(min(FIRST_TIMEOUT_S, resume_timeout_s))
        self._any_call_answered = False
        self._answered = self._draining = False  # these two are about the current call
        self._silent_ticks = 0
        self._checkpoint_parts: list[bytes] = []  # of a large checkpoint that is arriving

    def add(self, stream: StreamState) -> int:
        """Register a new stream, and return its id."""
        stream_id = next(self._ids)
        self.streams[stream_id] = stream
        return stream_id

    def receive(self, response: pb.MultiplexResponse) -> None:
        """Route a response's admissions, results, checkpoints and endings to their streams."""
        self._answered, self._silent_ticks = True, 0
        find = self.streams.get  # a stream that we have cancelled may still be mentioned
        for group in response.opened:
            for stream in filter(None, map(find, group.streams)):
                stream.admit(group.config.model)
        codec = codec_of_response(response)
        finals = codec.read_finals(response)
        partials = codec.read_partials(response) or repeat(None)
        answered, in_parts = map(find, response.streams[:]), codec.kind.streams_in_parts
        for known, credit, final, partial in zip(
            answered, response.credits[:], finals, partials, strict=False
        ):
            if known is not None:
                known.add_update(credit, final, partial, in_parts)
        for checkpoint in response.checkpoints:
            if saved := find(checkpoint.stream):
                saved.replay.advance(checkpoint.position, [checkpoint.data])
        if response.HasField("checkpoint_part"):
            self._add_checkpoint_part(response.checkpoint_part)
        self._draining |= response.leaving
        for stream in filter(None, map(find, response.closed)):
            stream.end(None)
        for failure in response.failures:
            if failed := find(failure.stream):
                failed.end(error_of(failure.code, failure.message))

    def _add_checkpoint_part(self, part: pb.CheckpointPart) -> None:
        """Collect a checkpoint that spans several responses, and give it to its stream whole."""
        self._checkpoint_parts.append(part.data)
        if part.last:
            parts, self._checkpoint_parts = self._checkpoint_parts, []
            if stream := self.streams.get(part.stream):
                stream.replay.advance(part.position, parts)

    def tick(self) -> bool:
        """Count one watchdog period, and return whether the server has been silent for too long.

        A frozen server, or one behind a proxy whose machine has died, causes no gRPC error. Only
        its missing heartbeats show that it is gone.
        """
        self._silent_ticks = self._silent_ticks + 1 if self.streams and self.resumable else 0
        return self._silent_ticks > _SILENT_TICKS

    def call_lost(self, error: RecurraError) -> float | None:
        """Handle the end of the current call, and queue the requests that resume its streams.

        Returns the seconds to wait before the next call, or None if every stream has ended.
        """
        if self._silent_ticks > _SILENT_TICKS:
            error = Unavailable(f"the server has said nothing for {_SILENT_TICKS * TICK_S:g} s")
        if self._answered:
            self._backoff, self._any_call_answered = Backoff(self._resume_timeout_s), True
        self.calls_lost += 1
        for stream in list(self.streams.values()) if self.resumable else ():
            stream.call_lost(error, server_died=self._answered and not self._draining)
        self._answered = self._draining = False
        self._silent_ticks, self._checkpoint_parts = 0, []
        retry = not self.error and is_connection_loss(error, self._any_call_answered)
        if not (self.streams and retry) or (delay_s := self._backoff.delay_s()) is None:
            self.fail(error)
            return None
        self.requests.clear()
        for stream in self.streams.values():
            stream.reopen()
        return delay_s

    def fail(self, error: RecurraError) -> None:
        """End every stream with `error`, and make no further call."""
        self.error = self.error or error
        for stream in list(self.streams.values()):
            stream.end(self.error)
        self._wake_writer()

    def close(self) -> None:
        """End every stream because the client is closed."""
        with self.lock:
            self.fail(Unavailable("the client is closed"))
