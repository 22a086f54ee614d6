"""The requests of a `Multiplex` call that are still to be sent."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from recurra.api.config import StreamConfig
from recurra.api.predictor import AUDIO_BYTES_A_SIZE, REQUEST_SIZE
from recurra.core.limits import MAX_MESSAGE_ENTRIES
from recurra.kinds.chunks import FLUSH, Chunk, cost
from recurra.kinds.tensors import Tensors
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import write_config
from recurra.wire.tensors import write_tensor_columns

_TEXT, _WORDS = pb.CHUNK_KIND_TEXT, pb.CHUNK_KIND_WORDS
# Each entry counts as this much at least, so the size limit keeps the entry limit too.
_ENTRY_SIZE = 4 * REQUEST_SIZE // MAX_MESSAGE_ENTRIES


class Config(NamedTuple):
    model: str
    settings: StreamConfig


class _Draft:
    __slots__ = ("cancels", "data", "entries", "opens", "part", "size", "strings", "tensors")

    def __init__(self) -> None:
        # By configuration and whether they are resumed.
        self.opens: dict[tuple[Config, bool], dict[int, pb.Resume | None]] = {}
        self.entries: list[tuple[int, Any, int]] = []  # stream, kind, length
        self.strings: list[str] = []
        self.data: list[bytes] = []
        self.tensors: list[Tensors] = []
        self.part: pb.CheckpointPart | None = None
        self.size = 0
        self.cancels = False

    def message(self) -> pb.MultiplexRequest:
        request = pb.MultiplexRequest(
            strings=self.strings, data=self.data, checkpoint_part=self.part
        )
        if self.tensors:
            write_tensor_columns(self.tensors, request.tensors)
        for (config, _), streams in self.opens.items():
            resumes = [resume for resume in streams.values() if resume is not None]
            request.open.add(config=write_config(*config), streams=streams, resumes=resumes)
        columns: list[Any] = [request.streams, request.kinds, request.lengths]
        for column, values in zip(columns, zip(*self.entries, strict=True), strict=False):
            column.extend(values)
        return request


class Drafts:
    def __init__(self, wake_writer: Callable[[], object]) -> None:
        self._wake_writer = wake_writer
        self._queue: deque[_Draft] = deque()

    def open(self, stream_id: int, config: Config, resume: pb.Resume | None) -> None:
        if self._queue and self._queue[-1].cancels:
            # A message's opens come first, but the cancelled stream's place must be free by then.
            self._queue.append(_Draft())
        decoding = config.settings.decoding
        size = cost([config.model, *decoding.phrases, *decoding.vocabulary, *decoding.stop])
        size += resume.ByteSize() // AUDIO_BYTES_A_SIZE if resume else 0
        self._last(size).opens.setdefault((config, resume is not None), {})[stream_id] = resume

    def checkpoint_part(self, stream_id: int, data: bytes) -> None:
        """Queue a part of a large checkpoint, which fills a request."""
        self._last(REQUEST_SIZE).part = pb.CheckpointPart(stream=stream_id, data=data)

    def put(self, stream_id: int, chunk: Chunk, size: int) -> None:
        if isinstance(chunk, list):
            draft = self._last(size)
            draft.entries.append((stream_id, _WORDS, len(chunk)))
            draft.strings += chunk
        elif isinstance(chunk, str):
            draft = self._last(size)
            draft.entries.append((stream_id, _TEXT, 1))
            draft.strings.append(chunk)
        elif isinstance(chunk, Tensors):
            draft = self._last(len(chunk.data) // AUDIO_BYTES_A_SIZE)
            draft.entries.append((stream_id, pb.CHUNK_KIND_TENSORS, 0))
            draft.tensors.append(chunk)
        elif chunk is FLUSH:
            self.mark(stream_id, pb.CHUNK_KIND_FLUSH)
        else:
            draft = self._last(len(chunk) // AUDIO_BYTES_A_SIZE)
            draft.entries.append((stream_id, pb.CHUNK_KIND_BYTES, 0))
            draft.data.append(chunk)

    def mark(self, stream_id: int, kind: Any) -> None:
        draft = self._last(0)
        draft.entries.append((stream_id, kind, 0))
        draft.cancels |= kind == pb.CHUNK_KIND_CANCEL

    def take(self) -> pb.MultiplexRequest | None:
        return self._queue.popleft().message() if self._queue else None

    def clear(self) -> None:
        self._queue.clear()

    def _last(self, size: int) -> _Draft:
        if not self._queue or self._queue[-1].size + size > REQUEST_SIZE:
            self._queue.append(_Draft())
            self._wake_writer()
        draft = self._queue[-1]
        draft.size += size + _ENTRY_SIZE
        return draft
