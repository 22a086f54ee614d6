"""Counting a stream's messages and output for its client, which then resumes by echoing.

A *message* is a chunk with an optional flush, as the client sent it. With each checkpoint the
client is told how many messages it may forget, and with each response it gets an opaque *cursor*:

    CRC-32 of the rest | the fields of `_FIELDS` | the unfinished passage's text (UTF-8)

A cursor names its checkpoint and holds a running checksum of the messages, so a replay that starts
at the wrong message is refused. So that there is always a message to check, the client sends again
the one in which the checkpoint lies or ends, and the part that is covered is skipped.
"""

import struct
import zlib
from collections import deque
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_UNCHECKED_REPLAY_COST
from recurra.engine.engine import Engine
from recurra.engine.streams import Checkpoint, Reply, Stream
from recurra.kinds.base import RESULT_KIND_OF, Progress
from recurra.kinds.chunks import FLUSH, Chunk, after, cost
from recurra.kinds.tensors import Tensors

_FORMAT = 1
_CRC = struct.Struct("<I")  # a checkpoint starts with one too, which serves to name it
_FIELDS = struct.Struct("<B4sQIIQIQQdQ")  # the format, then a `Cursor` flattened, less its text


class _Anchor(NamedTuple):
    """Where a checkpoint lies among the client's messages."""

    checkpoint_crc: bytes = b""
    messages: int = 0  # how many come before the one that it lies or ends in
    messages_crc: int = 0  # their running checksum
    covered_cost: int = 0  # of that one message


class Cursor(NamedTuple):
    """All that a server must know, beside the checkpoint, to go on from one of its responses."""

    anchor: _Anchor = _Anchor()
    received: int = 0  # how many messages had arrived
    received_crc: int = 0
    delivered: int = 0  # the `output_size` of all the finals
    progress: Progress = Progress()

    @classmethod
    def parse(cls, data: bytes, checkpoint: bytes) -> "Cursor":
        """Read an untrusted cursor, and check that `checkpoint` is the one that goes with it."""
        body = data[_CRC.size :]
        if len(body) < _FIELDS.size or _CRC.unpack_from(data) != (zlib.crc32(body),):
            raise BadInput("the cursor is damaged; send the last one back as it came")
        form, *values = _FIELDS.unpack_from(body)
        if form != _FORMAT:
            raise BadInput(f"the cursor has format {form}; this release reads {_FORMAT}")
        *anchor, received, received_crc, delivered, text_end, audio_end_s, passages_done = values
        text = body[_FIELDS.size :].decode(errors="replace")
        progress = Progress(text_end, audio_end_s, passages_done, text)
        cursor = cls(_Anchor(*anchor), received, received_crc, delivered, progress)
        if cursor.anchor.checkpoint_crc != checkpoint[: _CRC.size]:
            raise BadInput("the cursor goes with another checkpoint; send the last of each")
        return cursor


class MessageCounter:
    """Feeds a stream its client's messages, and counts those that are wholly answered."""

    def __init__(self, engine: Engine, stream: Stream) -> None:
        self._engine, self._stream = engine, stream
        self.answered = 0
        self._received_cost = self._answered_cost = stream.position
        self._ends: deque[int] = deque()  # `_received_cost` after each message not yet answered

    def feed(self, chunk: Chunk, flush: bool) -> None:
        """Take the next message."""
        stream, before = self._stream, self._stream.unanswered
        self._engine.feed(stream, chunk)
        if flush:
            self._engine.feed(stream, FLUSH)
        self._received_cost += stream.unanswered - before
        self._ends.append(self._received_cost)

    def note(self, reply: Reply) -> None:
        """Count a reply that is being sent."""
        self._answered_cost += sum(reply.costs)
        ends = self._ends
        while ends and ends[0] <= self._answered_cost:
            ends.popleft()
            self.answered += 1


class Ledger(MessageCounter):
    """Also makes the stream's cursors, and checks the replay of one that resumed from `start`."""

    def __init__(self, engine: Engine, stream: Stream, start: Cursor | None) -> None:
        super().__init__(engine, stream)
        self._start = start = start or Cursor()
        self._anchor, self._delivered = start.anchor, start.delivered
        self._progress = start.progress
        self._received = self.answered = self._oldest = start.anchor.messages
        self._crc, self._to_skip = start.anchor.messages_crc, start.anchor.covered_cost
        self._received_cost -= self._to_skip
        # `_received_cost` and `_crc` before each message from `_oldest`, the next possible anchor.
        self._before: deque[tuple[int, int]] = deque()
        self._held: list[Chunk] = []  # replayed input that waits to be checked

    def feed(self, chunk: Chunk, flush: bool) -> None:
        self._before.append((self._received_cost, self._crc))
        size = cost(chunk) + flush
        self._received, self._received_cost = self._received + 1, self._received_cost + size
        self._ends.append(self._received_cost)
        self._crc = zlib.crc32(_bytes_of(chunk), self._crc ^ size)
        chunks = [chunk, FLUSH] if flush else [chunk]
        self._held += self._uncovered(chunks) if self._to_skip else chunks
        if self._received < self._start.received:
            if self._received_cost - self._answered_cost <= MAX_UNCHECKED_REPLAY_COST:
                return
        elif self._received == self._start.received and self._crc != self._start.received_crc:
            raise self._wrong_replay()
        for one in self._held:
            self._engine.feed(self._stream, one)
        self._held.clear()

    def _uncovered(self, chunks: list[Chunk]) -> list[Chunk]:
        """Return what the checkpoint does not cover of the first message that is replayed."""
        covered, self._to_skip = self._to_skip, 0
        while chunks and covered >= cost(chunks[0]):
            covered -= cost(chunks.pop(0))
        if covered and not chunks:
            raise self._wrong_replay()
        return [after(chunks[0], covered), *chunks[1:]] if covered else chunks

    def check_replayed(self) -> None:
        """Refuse to end the input before all that the last server had is here again."""
        if self._received < self._start.received:
            raise self._wrong_replay()

    def _wrong_replay(self) -> BadInput:
        return BadInput(
            "the messages after the cursor are not those that the stream had: leave out exactly "
            f"the first {self._start.anchor.messages}, as the checkpoint's `messages` says, and "
            "send all the others again unchanged"
        )

    def note(self, reply: Reply) -> None:
        super().note(reply)
        while len(self._before) > 1 and self._before[1][0] < self._answered_cost:
            self._before.popleft()
            self._oldest += 1
        if any(reply.final.counts):
            kind, finals = RESULT_KIND_OF[reply.final.kind], reply.final.rows()[0]
            self._delivered += kind.output_size(finals)
            self._progress = kind.progress_after(self._progress, finals)

    def note_checkpoint(self, checkpoint: Checkpoint) -> int:
        """Go on from the last reply's checkpoint. Return how many messages a client may forget."""
        crc = checkpoint.data[: _CRC.size]
        if self._before:
            cost_before, crc_before = self._before[0]
            self._anchor = _Anchor(crc, self._oldest, crc_before, checkpoint.position - cost_before)
        else:  # the stream is opening
            self._anchor = self._anchor._replace(checkpoint_crc=crc)
        self._progress = self._progress._replace(passages_done=0)
        return self._anchor.messages

    def cursor(self) -> bytes:
        """Return the cursor that stands for all that has been noted."""
        start, progress = self._start, self._progress
        replaying = self._received < start.received
        body = _FIELDS.pack(
            _FORMAT,
            *self._anchor,
            start.received if replaying else self._received,
            start.received_crc if replaying else self._crc,
            self._delivered,
            progress.text_end,
            progress.audio_end_s,
            progress.passages_done,
        )
        body += progress.unfinished_text.encode()
        return _CRC.pack(zlib.crc32(body)) + body


def _bytes_of(chunk: Chunk) -> bytes:
    """Return a chunk's data, for a checksum."""
    if isinstance(chunk, list):
        return " ".join(chunk).encode()
    if isinstance(chunk, str):
        return chunk.encode()
    data = chunk.data if isinstance(chunk, Tensors) else chunk
    assert isinstance(data, bytes)
    return data
