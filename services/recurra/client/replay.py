"""The replay buffer: what a client keeps so that a stream can resume on another server."""

from collections.abc import Sequence
from typing import Any

from recurra.core.limits import MAX_REPLAY_BYTES_COST, MAX_REPLAY_TEXT_COST
from recurra.kinds.base import RESULT_KIND_OF, Progress
from recurra.kinds.chunks import Chunk, after, cost
from recurra.kinds.tensors import Tensors

_NO_PROGRESS = Progress()
_LONGEST_JOINED = 16_384  # characters; joining copies, so a longer text starts a new chunk


class Replay:
    """One stream's last checkpoint, the input sent since, and how far its output has come."""

    def __init__(self) -> None:
        self.checkpoint: Sequence[bytes] = (b"",)  # in the parts that it came in
        self.position = 0  # the cost of the input that the checkpoint covers
        self.chunks: list[Chunk] = []  # the input from `_kept_from` on
        self.sent = 0  # the cost of all the input
        self.delivered = 0  # the `output_size` of all the finals
        self.last_final: object = None
        self._kept_from = 0  # the cost of the input before `chunks`
        self._progress = _NO_PROGRESS  # kept up to date only for results that come in parts

    @property
    def complete(self) -> bool:
        """Whether all the input past the checkpoint is here, so that the stream can resume."""
        return self._kept_from == self.position

    @property
    def progress(self) -> Progress:
        """Where the delivered output ends, so that a new server can leave out what it repeats."""
        if (last := self.last_final) is None:
            return self._progress
        return RESULT_KIND_OF[type(last)].progress_after(self._progress, [last])

    def add(self, chunk: Chunk, size: int) -> None:
        """Keep a chunk that is being sent. Past the limit, drop all that came before it.

        Text is joined to the chunk before, which costs the same. Thousands of small lists would
        keep the garbage collector busy, and be slower to replay.
        """
        chunks, kept = self.chunks, self.sent - self._kept_from
        if kept > MAX_REPLAY_BYTES_COST and kept > _limit_for(chunk):
            chunks.clear()
            self._kept_from = self.sent
        last = chunks[-1] if chunk and chunks else None
        self.sent += size
        if last and isinstance(last, list) and isinstance(chunk, list):
            last += chunk
        elif isinstance(last, str) and isinstance(chunk, str) and 0 < len(last) <= _LONGEST_JOINED:
            chunks[-1] = last + chunk
        else:
            chunks.append(chunk[:] if type(chunk) is list else chunk)

    def note_parts(self, finals: list[Any]) -> None:
        """Count as delivered some finals of a kind that `streams_in_parts`, such as passages."""
        kind = RESULT_KIND_OF[type(finals[0])]
        self.delivered += kind.output_size(finals)
        self._progress = kind.progress_after(self._progress, finals)

    def advance(self, position: int, checkpoint: Sequence[bytes]) -> None:
        """Store a new checkpoint, and drop the input that it covers."""
        self.checkpoint, self.position = checkpoint, position
        if self._progress.passages_done:  # they are counted from the checkpoint
            self._progress = self._progress._replace(passages_done=0)
        if position <= self._kept_from:
            return
        chunks, first, kept = self.chunks, len(self.chunks), 0
        while kept < self.sent - position:
            first -= 1
            kept += cost(chunks[first])
        del chunks[:first]
        if covered := kept - (self.sent - position):  # it lies inside a large chunk
            chunks[0] = after(chunks[0], covered)
        self._kept_from = position


def _limit_for(chunk: Chunk) -> int:
    """Return how much cost the buffer may hold of this kind of input."""
    return MAX_REPLAY_BYTES_COST if isinstance(chunk, bytes | Tensors) else MAX_REPLAY_TEXT_COST
