"""The replay buffer: what a client keeps so that a stream can resume on another server."""

from collections.abc import Sequence

from recurra.core.limits import MAX_REPLAY_BYTES_COST, MAX_REPLAY_TEXT_COST
from recurra.kinds.chunks import Chunk, after, cost
from recurra.kinds.columns import output_size
from recurra.kinds.passages import Passage
from recurra.kinds.results import Progress
from recurra.kinds.tensors import Tensors
from recurra.kinds.tokens import Token
from recurra.kinds.utterances import Utterance

_LONGEST_JOINED = 16_384  # characters; joining copies, so a longer text starts a new chunk


class Replay:
    """One stream's last checkpoint, the input sent since, and how far its output has come."""

    __slots__ = (
        "_kept_from",
        "_passages_done",
        "_unfinished_text",
        "checkpoint",
        "chunks",
        "delivered",
        "last_final",
        "position",
        "sent",
    )

    def __init__(self) -> None:
        self.checkpoint: Sequence[bytes] = (b"",)  # in the parts that it came in
        self.position = 0  # the cost of the input that the checkpoint covers
        self.chunks: list[Chunk] = []  # the input from `_kept_from` on
        self.sent = 0  # the cost of all the input
        self.delivered = 0  # the `output_size` of all the finals
        self.last_final: object = None
        self._kept_from = 0  # the cost of the input before `chunks`
        self._passages_done, self._unfinished_text = 0, ""

    @property
    def complete(self) -> bool:
        """Whether all the input past the checkpoint is here, so that the stream can resume."""
        return self._kept_from == self.position

    @property
    def progress(self) -> Progress:
        """Where the delivered output ends, so that a new server can leave out what it repeats."""
        last = self.last_final
        return Progress(
            text_end=last.end if isinstance(last, Token) else 0,
            audio_end_s=last.end_s if isinstance(last, Utterance) else 0.0,
            passages_done=self._passages_done,
            unfinished_text=self._unfinished_text,
        )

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
        last = None if isinstance(last, str) and len(last) > _LONGEST_JOINED else last
        self.sent += size
        if last and isinstance(last, list) and isinstance(chunk, list):
            last += chunk
        elif last and isinstance(last, str) and isinstance(chunk, str):
            chunks[-1] = last + chunk
        else:
            chunks.append(chunk[:] if type(chunk) is list else chunk)

    def note_passages(self, passages: list[Passage]) -> None:
        """Count passages as delivered, and keep the text of one that is unfinished."""
        self.delivered += output_size(passages)
        for passage in passages:
            self._passages_done += passage.done
            self._unfinished_text = "" if passage.done else self._unfinished_text + passage.text

    def advance(self, position: int, checkpoint: Sequence[bytes]) -> None:
        """Store a new checkpoint, and drop the input that it covers."""
        self.checkpoint, self.position, self._passages_done = checkpoint, position, 0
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
