"""What `stream` does in both clients between a source of chunks and an open stream."""

from collections import deque
from collections.abc import AsyncIterable, Iterable, Sequence
from typing import Any

from recurra.api.sources import ChunkReader
from recurra.client.mux import BaseStream
from recurra.core.errors import INPUT_ERRORS, RecurraError
from recurra.kinds.chunks import Chunk, Sent
from recurra.kinds.results import Update


class Feed:
    """Follows which chunks the caller has had an answer to, and why the sender stopped."""

    def __init__(self, stream: BaseStream, chunks: Iterable[Sent] | AsyncIterable[Sent]) -> None:
        self.chunks = ChunkReader(chunks)
        self._stream = stream
        self._costs: deque[int] = deque()  # of `chunks.unanswered`
        self._cost_begun = 0  # what is still unanswered of the chunks whose answer has begun
        self._failure: BaseException | None = None

    def pieces(self, chunk: Any) -> Sequence[tuple[Chunk, int]]:
        """Split the chunk that was just read into the pieces to send, each with its cost."""
        try:
            pieces = self._stream._pieces(chunk)
        except RecurraError:
            self.chunks.reject_last()
            raise
        self._costs.append(pieces[0][1] if len(pieces) == 1 else sum(cost for _, cost in pieces))
        return pieces

    def fail(self, error: BaseException) -> None:
        """Pass the sender's exception to the caller. After an ordinary error the earlier chunks
        are answered first; an exit or a cancellation ends the stream at once."""
        self._failure = error
        if not (self._stream.pending and isinstance(error, Exception)):
            self._stream._cancel()

    def take(self) -> Update | None:
        """The next update, or None after the last. Call it when there is one or the stream has
        ended."""
        stream, pending = self._stream, self._stream.pending
        if (update := stream._take()) is None:
            if self._failure:
                raise self._failure
            return None
        credit = pending - stream.pending
        self._cost_begun -= credit
        # A decoder's output comes before the credit for the chunk that caused it.
        least = 1 if update.final and not credit else 0
        while self._cost_begun < least and self._costs:
            self._cost_begun += self._costs.popleft()
            self.chunks.unanswered.popleft()
        if self._failure and not stream.pending:
            stream._cancel()
        return update

    def stop(self) -> None:
        """Leave the unanswered chunks to the source's next stream, unless they failed this one."""
        self.chunks.stop(give_back=not isinstance(self._stream._error, INPUT_ERRORS))
