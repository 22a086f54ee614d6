"""The outgoing queue of a `Multiplex` call, which packs many streams' chunks into each request."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from recurra.api.config import StreamConfig
from recurra.core.limits import MAX_MESSAGE_ENTRIES
from recurra.kinds.base import BYTES_PER_SIZE, REQUEST_SIZE
from recurra.kinds.chunks import FLUSH, Chunk, cost
from recurra.kinds.tensors import Tensors
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import write_config
from recurra.wire.tensors import write_tensor_columns

_TEXT, _WORDS = pb.CHUNK_KIND_TEXT, pb.CHUNK_KIND_WORDS
# Each entry counts as this much at least, so the size limit keeps the entry limit too.
_ENTRY_SIZE = 4 * REQUEST_SIZE // MAX_MESSAGE_ENTRIES


class _OpenGroup(NamedTuple):
    """What the streams have in common that one `open` entry of a request can open together."""

    model: str
    config: StreamConfig
    resumed: bool


class _Request:
    """A `MultiplexRequest` that is still being filled, as plain lists."""

    def __init__(self) -> None:
        self.opens: dict[_OpenGroup, dict[int, pb.Resume | None]] = {}  # then by stream id
        self.entries: list[tuple[int, Any, int]] = []  # a chunk each: stream id, kind, length
        self.strings: list[str] = []
        self.data: list[bytes] = []
        self.tensors: list[Tensors] = []
        self.part: pb.CheckpointPart | None = None
        self.size = 0
        self.cancels = False

    def message(self) -> pb.MultiplexRequest:
        """Build the protobuf message."""
        request = pb.MultiplexRequest(
            strings=self.strings, data=self.data, checkpoint_part=self.part
        )
        if self.tensors:
            write_tensor_columns(self.tensors, request.tensors)
        for group, streams in self.opens.items():
            resumes = [resume for resume in streams.values() if resume is not None]
            config = write_config(group.model, group.config)
            request.open.add(config=config, streams=streams, resumes=resumes)
        columns: list[Any] = [request.streams, request.kinds, request.lengths]
        for column, values in zip(columns, zip(*self.entries, strict=True), strict=False):
            column.extend(values)
        return request


class PendingRequests:
    """The requests that wait to be written. Whatever is queued joins the last one while it fits.

    So the slower the connection, the more each message carries. `wake_writer` is called when a
    new request is begun.
    """

    def __init__(self, wake_writer: Callable[[], object]) -> None:
        self._wake_writer = wake_writer
        self._queue: deque[_Request] = deque()

    def open(
        self, stream_id: int, model: str, config: StreamConfig, resume: pb.Resume | None
    ) -> None:
        """Queue the opening of a stream, or with `resume` its reopening on another server."""
        if self._queue and self._queue[-1].cancels:
            # A message's opens come first, but the cancelled stream's slot must be free by then.
            self._queue.append(_Request())
        decoding = config.decoding
        size = cost([model, *decoding.phrases, *decoding.vocabulary, *decoding.stop])
        size += resume.ByteSize() // BYTES_PER_SIZE if resume else 0
        group = _OpenGroup(model, config, resume is not None)
        self._reserve(size).opens.setdefault(group, {})[stream_id] = resume

    def checkpoint_part(self, stream_id: int, data: bytes) -> None:
        """Queue a part of a large checkpoint, which fills a request."""
        self._reserve(REQUEST_SIZE).part = pb.CheckpointPart(stream=stream_id, data=data)

    def put(self, stream_id: int, chunk: Chunk, size: int) -> None:
        """Queue a chunk of input whose cost is `size`."""
        if isinstance(chunk, list):
            request = self._reserve(size)
            request.entries.append((stream_id, _WORDS, len(chunk)))
            request.strings += chunk
        elif isinstance(chunk, str):
            request = self._reserve(size)
            request.entries.append((stream_id, _TEXT, 1))
            request.strings.append(chunk)
        elif isinstance(chunk, Tensors):
            request = self._reserve(len(chunk.data) // BYTES_PER_SIZE)
            request.entries.append((stream_id, pb.CHUNK_KIND_TENSORS, 0))
            request.tensors.append(chunk)
        elif chunk is FLUSH:
            self.signal(stream_id, pb.CHUNK_KIND_FLUSH)
        else:
            request = self._reserve(len(chunk) // BYTES_PER_SIZE)
            request.entries.append((stream_id, pb.CHUNK_KIND_BYTES, 0))
            request.data.append(chunk)

    def signal(self, stream_id: int, kind: pb.ChunkKind.ValueType) -> None:
        """Queue an entry with no payload: a flush, a close or a cancel."""
        request = self._reserve(0)
        request.entries.append((stream_id, kind, 0))
        request.cancels |= kind == pb.CHUNK_KIND_CANCEL

    def take(self) -> pb.MultiplexRequest | None:
        """Remove and return the oldest request, or None if there is none."""
        return self._queue.popleft().message() if self._queue else None

    def clear(self) -> None:
        """Drop every request, because the call that they were meant for is lost."""
        self._queue.clear()

    def _reserve(self, size: int) -> _Request:
        """Reserve `size` in the last request, or in a new one if that is full, and return it."""
        if not self._queue or self._queue[-1].size + size > REQUEST_SIZE:
            self._queue.append(_Request())
            self._wake_writer()
        request = self._queue[-1]
        request.size += size + _ENTRY_SIZE
        return request
