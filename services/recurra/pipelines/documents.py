"""Buffers inputs that can only be processed whole, such as a tree or an image. A flush ends each.

A stream's checkpoints hold no part of a document, so a client that resumes sends it again from its
start. The state that `Step` returns does hold it.
"""

from abc import abstractmethod
from itertools import islice
from typing import Any, AnyStr, Generic, NamedTuple

from pydantic import TypeAdapter

from recurra.core.errors import BadInput, ServerFull, TooLarge
from recurra.core.limits import MAX_UNANSWERED_SIZE
from recurra.engine.pipeline import Pipeline, StepOutput, to_json
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.runtime.arena import Arena
from recurra.text.sentences import Offset

_CHARS_PER_STEP = 65_536  # or one document, however long
_MIN_PART_SIZE = 4096  # shorter parts are merged, so that tiny chunks cost no more to hold
# The stream's position, or else the start and the text of its unfinished document.
_SAVED: TypeAdapter[int | tuple[int, str]] = TypeAdapter(Offset | tuple[Offset, str])


class Document(NamedTuple, Generic[AnyStr]):
    """One complete input, and its span in the stream."""

    data: AnyStr
    start: int
    end: int


class BufferState(NamedTuple, Generic[AnyStr]):
    """A stream's buffered input."""

    start: int = 0  # the span of the unfinished document
    end: int = 0
    parts: tuple[AnyStr, ...] = ()  # of the unfinished document
    complete: tuple[Document[AnyStr], ...] = ()  # and not yet answered


class DocumentBuffer(Generic[AnyStr]):
    """Joins chunks into documents, and limits both each one's size and all that a model buffers.

    `what` and `unit` name a document and its unit of size in error messages.
    """

    def __init__(self, data_type: type[AnyStr], what: str, max_size: int, unit: str) -> None:
        self._data_type: type[AnyStr] = data_type
        self._too_long = f"{what} is over the limit of {max_size:,} {unit}"
        self._what, self._max_size, self._total = what, max_size, 0
        self._sizes: dict[int, int] = {}  # by a stream's row

    def add(self, row: int, state: BufferState[AnyStr], chunks: list[Chunk]) -> BufferState[AnyStr]:
        """Buffer a stream's chunks. A flush completes a document, unless that is blank."""
        start, end, parts, complete = (
            state.start,
            state.end,
            list(state.parts),
            list(state.complete),
        )
        for chunk in chunks:
            if isinstance(chunk, self._data_type):
                end += len(chunk)
                if end - start > self._max_size:
                    raise TooLarge(self._too_long)
                merges = parts and len(parts[-1]) < _MIN_PART_SIZE
                parts.append(parts.pop() + chunk if merges else chunk)
            elif chunk is FLUSH:
                data = self._data_type().join(parts)
                if data if isinstance(data, bytes) else data.strip():
                    complete.append(Document(data, start, end))
                start, parts = end, []
            elif chunk:
                raise BadInput(f"give {self._what} as one text, not as words")
        return self.account(row, BufferState(start, end, tuple(parts), tuple(complete)))

    def account(self, row: int, state: BufferState[AnyStr]) -> BufferState[AnyStr]:
        """Record `state` as all that a stream buffers, and return it. May raise `ServerFull`."""
        size = state.end - (state.complete[0].start if state.complete else state.start)
        growth = size - self._sizes.get(row, 0)
        if growth > 0 and self._total + growth > MAX_UNANSWERED_SIZE:
            raise ServerFull("the model holds as much unanswered input as it may; try later")
        self._sizes[row], self._total = size, self._total + growth
        return state

    def restored(self, start: int, unfinished: AnyStr) -> BufferState[AnyStr]:
        """Rebuild a stream's state from the start and the data of its unfinished document."""
        if len(unfinished) > self._max_size:
            raise ValueError(self._too_long)
        return BufferState(start, start + len(unfinished), (unfinished,) if unfinished else ())

    def release(self, row: int) -> None:
        """Stop counting a stream that has ended."""
        self._total -= self._sizes.pop(row, 0)


class DocumentPipeline(Pipeline[BufferState[str]]):
    """The base of pipelines that take text documents, and answer each in one engine step."""

    start = BufferState()
    answer_kind: type[Any]

    def __init__(self, what: str, max_chars: int) -> None:
        self._buffer = DocumentBuffer(str, what, max_chars, "characters")

    @abstractmethod
    def answer(self, documents: list[Document[str]]) -> Columns:
        """Run the model, and return the results with a count for each document."""

    def release(self, row: int) -> None:
        self._buffer.release(row)

    def can_save(self, codec_state: BufferState[str]) -> bool:
        return codec_state.start == codec_state.end

    def dump_codec_state(self, codec_state: BufferState[str]) -> bytes:
        start, unfinished = codec_state.start, "".join(codec_state.parts)
        return to_json((start, unfinished) if unfinished else start).encode()

    def parse_codec_state(self, data: bytes, fresh: BufferState[str]) -> BufferState[str]:
        saved = _SAVED.validate_json(data)
        start, unfinished = saved if isinstance(saved, tuple) else (saved, "")
        return self._buffer.restored(start, unfinished)

    def advance(
        self,
        arena: Arena,
        rows: list[int],
        codec_states: list[BufferState[str]],
        inputs: list[list[Chunk]],
    ) -> StepOutput[BufferState[str]]:
        after = list(map(self._buffer.add, rows, codec_states, inputs))
        documents: list[Document[str]] = []
        room, taken = _CHARS_PER_STEP * self.budget_multiplier, []
        for index, state in enumerate(after):
            count = 0
            while count < len(state.complete) and room > 0:
                room -= len(state.complete[count].data)
                count += 1
            taken.append(count)
            if count:
                documents += state.complete[:count]
                left = BufferState(state.start, state.end, state.parts, state.complete[count:])
                after[index] = self._buffer.account(rows[index], left)
        final = self.answer(documents) if documents else Columns.of(self.answer_kind, [])
        counts = iter(final.counts)
        final = final._replace(counts=[sum(islice(counts, count)) for count in taken])
        return StepOutput(final, after, is_decoding=[bool(state.complete) for state in after])
