"""One stream as both clients track it: flow control, unread updates, and resuming.

Flow control is by credit. Each chunk has a cost, at most `STREAM_CREDIT` of which may be pending,
and the credit comes back when the caller reads the update that answers the chunk. So a stream that
nobody reads stalls without holding up the others on its call.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Any

from recurra.api.config import StreamConfig
from recurra.client import fork
from recurra.client.replay import Replay
from recurra.core.errors import BadInput, RecurraError, TimedOut, Unavailable
from recurra.core.limits import MAX_WORD_CHARS, STREAM_CREDIT
from recurra.kinds.chunks import FLUSH, Chunk, as_chunk, checked_cost, cost, split
from recurra.kinds.image import Image
from recurra.kinds.results import Update, standing_partial
from recurra.kinds.text import WORDS
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import write_resume

if TYPE_CHECKING:
    from recurra.client.mux import Mux

SEND_TIMEOUT_S = 60.0
_PIECE_COST = STREAM_CREDIT // 4
# A stream fails once this many servers in a row are lost with the same input of its unanswered, as
# that input may be the cause. At two, a call that brought down two replicas would take every
# stream that had moved from the first to the second with it.
_MOST_SERVERS_LOST = 3

Pieces = Sequence[tuple[Chunk, int]]
"""A chunk cut into parts that each fit in a stream's credit, each with its cost."""


def no_response(timeout_s: float | None) -> TimedOut:
    """Make the error for a wait on the server that timed out."""
    return TimedOut(f"the server said nothing within {timeout_s:g} s")


class StreamState(ABC):
    """Everything about a stream except how to wait, which each client adds in a subclass.

    Callers hold `lock`, except for `split`.
    """

    def __init__(self, mux: "Mux", model: str, config: StreamConfig) -> None:
        checked_cost(model)
        self.model = ""  # NAME@VERSION, once a server has admitted the stream
        self.pending = 0  # the cost of the input whose answer the caller has not read
        self.updates: deque[tuple[Update, int]] = deque()  # unread, each with the credit it returns
        self.ended = False
        self.error: RecurraError | None = None
        self.replay = Replay()
        self.repeated_credit = 0  # what a new server will return for input answered before
        self.mux, self.lock, self.fork_generation = mux, mux.lock, fork.generation
        self._requested_model = model
        self._config = config.checked()._replace(resumable=mux.resumable)
        self._partial: list[Any] = []  # the latest partial result
        self._closed = self._sender_blocked = False
        self._admitted = False  # on the current call; no input is sent until then
        self._servers_lost = 0  # in a row, while the stream's progress stood at `_stuck_at`
        self._stuck_at = -1
        self._id = mux.add(self)
        mux.requests.open(self._id, model, self._config, None)

    @abstractmethod
    def wake(self) -> None:
        """End every wait in `changed`."""

    @abstractmethod
    def changed(self, timeout_s: float | None = None) -> Awaitable[bool]:
        """Wait for the next `wake`. The result is False if the timeout came first."""

    # What the stream's owner does.

    async def wait_until_open(self, timeout_s: float | None) -> None:
        """Wait for a server to admit the stream. If that fails or is interrupted, cancel it."""
        try:
            while not self.model:
                if self.error:
                    raise self.error
                if not await self.changed(timeout_s):
                    raise no_response(timeout_s)
        except BaseException:
            self.cancel()
            raise

    def split(self, chunk: Any) -> Pieces:
        """Validate a caller's chunk, and cut it into pieces if it is large."""
        if self.fork_generation != fork.generation:
            raise fork.inherited_stream()
        if type(chunk) is bytes and self._config.audio is None:
            raise BadInput(
                "bytes are audio, and the stream has no audio format; or use Image(data)"
            )
        if type(chunk) is list:  # the commonest chunk is spared the look-up of its kind
            size = WORDS.checked_cost(chunk)
        else:
            size = checked_cost(chunk := as_chunk(chunk) if type(chunk) in (dict, Image) else chunk)
        if size <= MAX_WORD_CHARS:
            return ((chunk, size),)
        return [(piece, cost(piece)) for piece in split(chunk, _PIECE_COST)]

    def try_send(self, pieces: Pieces) -> Pieces:
        """Queue as many of the pieces as there is credit for, and return the rest."""
        if self._closed or self.ended:
            raise self.error or BadInput("the stream is closed, and takes no more input")
        for piece, size in (rest := iter(pieces)):
            if self.pending + size > STREAM_CREDIT:
                self._sender_blocked = True
                return [(piece, size), *rest]
            self.pending += size
            if self.mux.resumable:
                self.replay.add(piece, size)
            if self._admitted:
                self.mux.requests.put(self._id, piece, size)
        return ()

    async def send(self, pieces: Pieces, timeout_s: float | None) -> None:
        """Queue all of the pieces, waiting for credit as needed.

        A timeout ends the stream, because part of the chunk may already have gone. Callers try
        `try_send` first, so that most chunks need no coroutine.
        """
        while pieces := self.try_send(pieces):
            if not await self.changed(timeout_s):
                self.cancel(TimedOut("the stream is stalled: read its updates while you send"))

    def take_update(self) -> Update | None:
        """Return the oldest unread update and restore its credit, or None after the last.

        Call it only when there is an update or the stream has ended.
        """
        if self.updates:
            update, credit = self.updates.popleft()
            self.pending -= credit
            if self._sender_blocked:
                self._sender_blocked = False
                self.wake()
            return update
        if self.error:
            raise self.error
        return None

    def close(self) -> None:
        """End the input. The server answers what is left, and then ends the stream."""
        if not (self._closed or self.ended):
            self._closed = True
            self.pending += cost(FLUSH)
            if self._admitted:
                self.mux.requests.signal(self._id, pb.CHUNK_KIND_CLOSE)

    def cancel(self, error: RecurraError | None = None) -> None:
        """End the stream at once, and tell the server to drop it."""
        if not self.ended:
            self.mux.requests.signal(self._id, pb.CHUNK_KIND_CANCEL)
            self.end(error)

    # What the `Mux` does as the server responds or is lost.

    def admit(self, model: str) -> None:
        """Record that a server has opened the stream, and send it the input since the checkpoint.

        Input sent along with the open could crash a server before it had responded at all. That
        would look like a failure to connect, and be retried on every replica.
        """
        self.model, self._admitted = model, True
        for chunk in self.replay.chunks:
            self.mux.requests.put(self._id, chunk, cost(chunk))
        if self._closed:
            self.mux.requests.signal(self._id, pb.CHUNK_KIND_CLOSE)
        self.repeated_credit = self._answered_cost() - self.replay.position
        self.wake()

    def add_update(
        self, credit: int, final: list[Any], partial: list[Any] | None, in_parts: bool
    ) -> None:
        """Queue the server's answer to `credit` worth of input, for the owner to read."""
        if self.repeated_credit:
            repeated = min(credit, self.repeated_credit)
            self.repeated_credit -= repeated
            credit -= repeated
            if not (credit or final):
                return
        if in_parts and final:  # see `ResultKind.streams_in_parts`
            self.replay.note_parts(final)
        elif final:
            self.replay.delivered += len(final)
            self.replay.last_final = final[-1]
        self._partial = partial = standing_partial(self._partial, final, partial)
        # `tuple.__new__` skips a named tuple's Python constructor: 112 ns in place of 175.
        self.updates.append((tuple.__new__(Update, (final, partial)), credit))
        self.wake()

    def call_lost(self, error: RecurraError, server_died: bool) -> None:
        """Record that the call was lost, and end the stream if it cannot or should not resume."""
        if server_died and (self._unanswered_cost() or not self._admitted):
            progress = self._answered_cost() + self.replay.delivered
            self._servers_lost = self._servers_lost + 1 if progress == self._stuck_at else 1
            self._stuck_at = progress
        if self._servers_lost >= _MOST_SERVERS_LOST:
            reason = (
                f"{self._servers_lost} servers in a row were lost with the same input unanswered, "
                "so it is sent to no more"
            )
        elif not self.replay.complete:
            reason = "more input had passed with no checkpoint than a client keeps to replay"
        else:
            return
        self.end(Unavailable(f"{error}; {reason}"))

    def reopen(self) -> None:
        """Ask the next server for the stream, on the same version and from its last checkpoint."""
        replay, requests, resume = self.replay, self.mux.requests, None
        self._admitted = False
        if self.model:
            resume = write_resume(replay.delivered, replay.progress)
            if len(replay.checkpoint) == 1:
                resume.checkpoint = replay.checkpoint[0]
            else:
                for part in replay.checkpoint:
                    requests.checkpoint_part(self._id, part)
        requests.open(self._id, self.model or self._requested_model, self._config, resume)

    def end(self, error: RecurraError | None) -> None:
        """Take the stream off its call. The owner gets `error` after the unread updates."""
        self.ended, self.error, self.replay = True, error, Replay()
        del self.mux.streams[self._id]
        self.wake()

    def _unanswered_cost(self) -> int:
        """Return the cost of the input that no server has answered."""
        return self.pending - sum([credit for _, credit in self.updates])

    def _answered_cost(self) -> int:
        """Return the cost of all the input that any server has answered."""
        return self.replay.sent + self._closed - self._unanswered_cost()
