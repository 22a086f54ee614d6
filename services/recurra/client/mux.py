"""The client's side of `Multiplex`, with no I/O: credit, queued messages, and sorting replies.

The sync and asyncio clients add only their way of waiting.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import count, repeat
from typing import Any, NamedTuple, TypeVar

from recurra.core.chunks import FLUSH, Chunk, checked_cost, cost, split
from recurra.core.config import StreamConfig
from recurra.core.errors import BadInput, RecurraError
from recurra.core.limits import MAX_MESSAGE_ENTRIES, MAX_WORD_CHARS, STREAM_CREDIT
from recurra.core.predictor import AUDIO_BYTES_A_SIZE, REQUEST_SIZE
from recurra.core.results import Update, standing_guess
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import write_config
from recurra.wire.results import read_finals, read_guesses
from recurra.wire.status import error_of

# With several connections in flight, the server works on one while the client works on another.
_STREAMS_BEFORE_SPREADING = 128
_MAX_CONNECTIONS = 4
_PIECE_COST = STREAM_CREDIT // 4
_TEXT, _WORDS = pb.CHUNK_KIND_TEXT, pb.CHUNK_KIND_WORDS


class Config(NamedTuple):
    model: str
    settings: StreamConfig


class _Draft:
    """A request that is still being filled."""

    __slots__ = ("audio", "cancels", "cost", "entries", "opens", "strings")

    def __init__(self) -> None:
        self.opens: dict[Config, list[int]] = {}
        self.entries: list[tuple[int, Any, int]] = []  # stream, kind, length
        self.strings: list[str] = []
        self.audio: list[bytes] = []
        self.cost = 0
        self.cancels = False

    def message(self) -> pb.MultiplexRequest:
        request = pb.MultiplexRequest(strings=self.strings, audio=self.audio)
        for config, ids in self.opens.items():
            request.open.add(config=write_config(*config), streams=ids)
        columns: list[Any] = [request.streams, request.kinds, request.lengths]
        for column, values in zip(columns, zip(*self.entries, strict=True), strict=False):
            column.extend(values)
        return request


# Each entry counts as this much at least, so the cost limit keeps the entry limit too.
_ENTRY_COST = 4 * REQUEST_SIZE // MAX_MESSAGE_ENTRIES


class Mux:
    """One `Multiplex` call."""

    def __init__(self, wake_writer: Callable[[], object]) -> None:
        self.streams: dict[int, BaseStream] = {}
        self.error: RecurraError | None = None
        self._wake_writer = wake_writer
        self._drafts: deque[_Draft] = deque()
        self._ids = count(1)

    def open(self, stream: "BaseStream", config: Config) -> int:
        checked_cost(config.model)
        config = Config(config.model, config.settings.checked())
        if self._drafts and self._drafts[-1].cancels:
            # A message's opens come first, but the cancelled stream's place must be free by then.
            self._drafts.append(_Draft())
        stream_id = next(self._ids)
        self.streams[stream_id] = stream
        decoding = config.settings.decoding
        size = cost([config.model, *decoding.phrases, *decoding.vocabulary])
        self._draft(size).opens.setdefault(config, []).append(stream_id)
        return stream_id

    def put(self, stream_id: int, kind: Any, strings: Sequence[str] = (), size: int = 0) -> None:
        draft = self._draft(size)
        draft.entries.append((stream_id, kind, len(strings)))
        draft.strings += strings

    def put_audio(self, stream_id: int, samples: bytes) -> None:
        draft = self._draft(len(samples) // AUDIO_BYTES_A_SIZE)
        draft.entries.append((stream_id, pb.CHUNK_KIND_AUDIO, 0))
        draft.audio.append(samples)

    def cancel(self, stream_id: int) -> None:
        self.put(stream_id, pb.CHUNK_KIND_CANCEL)
        self._drafts[-1].cancels = True

    def next_request(self) -> pb.MultiplexRequest | None:
        return self._drafts.popleft().message() if self._drafts else None

    def receive(self, response: pb.MultiplexResponse) -> None:
        find = self.streams.get  # a stream that we have cancelled may still be mentioned
        for group in response.opened:
            for stream in filter(None, map(find, group.streams)):
                stream.model = group.config.model
                stream._wake()
        finals = read_finals(response)
        guesses = read_guesses(response) or repeat(None)
        answered = map(find, response.streams[:])
        for known, credit, final, new in zip(
            answered, response.credits[:], finals, guesses, strict=False
        ):
            if known is not None:
                known._guess = guess = standing_guess(known._guess, final, new)
                known._updates.append((tuple.__new__(Update, (final, guess)), credit))
                known._wake()
        for stream in filter(None, map(find, response.closed)):
            stream._end(None)
        for failure in response.failures:
            if failed := find(failure.stream):
                failed._end(error_of(failure.code, failure.message))

    def fail(self, error: RecurraError) -> None:
        """The call is over, and with it every stream."""
        self.error = self.error or error
        for stream in list(self.streams.values()):
            stream._end(self.error)
        self._wake_writer()

    def _draft(self, size: int) -> _Draft:
        if not self._drafts or self._drafts[-1].cost > REQUEST_SIZE:
            self._drafts.append(_Draft())
            self._wake_writer()
        draft = self._drafts[-1]
        draft.cost += size + _ENTRY_COST
        return draft


class BaseStream:
    """A stream's books. Credit comes back as its updates are read, so an unread one stalls."""

    def __init__(self, mux: Mux, config: Config) -> None:
        self.model = ""
        """NAME@VERSION."""
        self.pending = 0
        """The cost of the input whose answer has not been read. 0 when the stream has caught up."""
        self._mux = mux
        self._updates: deque[tuple[Update, int]] = deque()
        self._guess: list[Any] = []
        self._closed = self._ended = False
        self._error: RecurraError | None = None
        self._id = mux.open(self, config)

    def _wake(self) -> None:
        """Rouse whoever waits on this stream."""
        raise NotImplementedError

    def _is_open(self) -> bool:
        if self._error and not self.model:
            raise self._error
        return bool(self.model)

    @staticmethod
    def _pieces(chunk: Chunk) -> Sequence[tuple[Chunk, int]]:
        size = checked_cost(chunk)
        if size <= MAX_WORD_CHARS:
            return ((chunk, size),)
        return [(piece, cost(piece)) for piece in split(chunk, _PIECE_COST)]

    def _try_send(self, chunk: Chunk, size: int) -> bool:
        if self._closed or self._ended:
            raise self._error or BadInput("the stream is closed, and takes no more input")
        if self.pending + size > STREAM_CREDIT:
            return False
        self.pending += size
        if isinstance(chunk, list):
            self._mux.put(self._id, _WORDS, chunk, size)
        elif isinstance(chunk, bytes):
            self._mux.put_audio(self._id, chunk)
        elif chunk is FLUSH:
            self._mux.put(self._id, pb.CHUNK_KIND_FLUSH)
        else:
            self._mux.put(self._id, _TEXT, (chunk,), size)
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

    def _close(self) -> None:
        if not (self._closed or self._ended):
            self._closed = True
            self.pending += cost(FLUSH)
            self._mux.put(self._id, pb.CHUNK_KIND_CLOSE)

    def _cancel(self, error: RecurraError | None = None) -> None:
        if not self._ended:
            self._mux.cancel(self._id)
            self._end(error)

    def _end(self, error: RecurraError | None) -> None:
        self._ended, self._error = True, error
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
