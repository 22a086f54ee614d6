"""Feeding an open stream from an iterable of chunks, which is what both clients' `stream` does."""

from collections import deque
from collections.abc import AsyncIterable, Iterable
from typing import Self

from recurra.api.sources import END, ChunkReader
from recurra.client import fork
from recurra.client.stream_state import Pieces, StreamState
from recurra.core.errors import INPUT_ERRORS, RecurraError
from recurra.kinds.chunks import Sent
from recurra.kinds.results import Update

Source = Iterable[Sent] | AsyncIterable[Sent]


class Feed:
    """Sends a source's chunks on a stream, and tracks which ones the caller has had an answer to.

    `send_all` runs in a thread or task of its own while the caller loops on `receive`. Leaving
    the `with` block cancels the stream.
    """

    def __init__(self, stream: StreamState, chunks: Source) -> None:
        self._stream, self._reader = stream, ChunkReader(chunks)
        self._costs: deque[int] = deque()  # of each chunk in `_reader.unanswered`
        self._cost_begun = 0  # what is still unanswered of the chunks whose answer has begun
        self._failure: BaseException | None = None  # what stopped `send_all`

    async def send_all(self) -> None:
        """Send every chunk and close the stream. An exception is kept for `receive` to raise."""
        stream, reader = self._stream, self._reader
        try:
            while True:
                chunk = await reader.read_async() if reader.is_async else reader.read()
                if chunk is END:
                    break
                pieces = self._split(chunk)
                with stream.lock:
                    if rest := stream.try_send(pieces):
                        await stream.send(rest, None)
            with stream.lock:
                stream.close()
        except BaseException as error:
            # After an ordinary error the earlier chunks are answered first. An exit or a
            # cancellation ends the stream at once.
            with stream.lock:
                self._failure = error
                if not (stream.pending and isinstance(error, Exception)):
                    stream.cancel()

    def _take_update(self) -> Update | None:
        """Take the stream's next update, and mark the chunks that it answers.

        It has the conditions of `StreamState.take_update`, and raises the source's exception in
        place of the last None.
        """
        stream, pending = self._stream, self._stream.pending
        if (update := stream.take_update()) is None:
            if self._failure:
                raise self._failure
            return None
        credit = pending - stream.pending
        self._cost_begun -= credit
        # A decoder's output comes before the credit for the chunk that caused it.
        least = 1 if update.final and not credit else 0
        while self._cost_begun < least and self._costs:
            self._cost_begun += self._costs.popleft()
            self._reader.unanswered.popleft()
        if self._failure and not stream.pending:
            stream.cancel()
        return update

    async def receive(self) -> Update | None:
        """Wait for the next update and return it, or None after the last."""
        stream = self._stream
        if stream.fork_generation != fork.generation:
            raise fork.inherited_stream()
        with stream.lock:
            while not (stream.updates or stream.ended):
                await stream.changed()
            return self._take_update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        stream = self._stream
        if stream.fork_generation == fork.generation:
            # The unanswered chunks go to the source's next stream, unless they failed this one.
            self._reader.stop(give_back=not isinstance(stream.error, INPUT_ERRORS))
            with stream.lock:
                stream.cancel()

    def _split(self, chunk: Sent) -> Pieces:
        """Cut the chunk that was just read into the pieces to send, and record its cost."""
        try:
            pieces = self._stream.split(chunk)
        except RecurraError:
            self._reader.reject_last()
            raise
        self._costs.append(pieces[0][1] if len(pieces) == 1 else sum(cost for _, cost in pieces))
        return pieces
