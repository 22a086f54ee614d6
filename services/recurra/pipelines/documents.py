"""Inputs that mean nothing until they are whole, such as a tree. A flush ends each.

No checkpoint holds a part of one, so a client that resumes sends it again from its start.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from recurra.core.errors import BadInput, ServerFull, TooLarge
from recurra.core.limits import MAX_UNANSWERED_SIZE
from recurra.engine.pipeline import Pipeline, StepOutput
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.runtime.arena import Arena
from recurra.text.sentences import Offset

_CHARS_PER_STEP = 65_536  # or one document, however long
_POSITION = TypeAdapter(Offset)


class Document(NamedTuple):
    data: Any  # text or bytes
    start: int  # in the stream
    end: int


class BufferState(NamedTuple):
    start: int = 0  # of the open document
    end: int = 0
    pieces: tuple[Any, ...] = ()  # of it
    whole: tuple[Document, ...] = ()  # and not yet answered


class DocumentBuffer:
    """Joins chunks into documents, within the limits on each and on all that a model holds."""

    def __init__(self, what: str, longest: int, unit: str) -> None:
        self._too_long = f"{what} is over the limit of {longest:,} {unit}"
        self._what, self._longest, self._total = what, longest, 0
        self._held: dict[int, int] = {}  # by a stream's row

    def add(self, row: int, gathered: BufferState, chunks: Sequence[Chunk]) -> BufferState:
        start, end, pieces, whole = gathered
        for chunk in chunks:
            if isinstance(chunk, str | bytes):
                end += len(chunk)
                if end - start > self._longest:
                    raise TooLarge(self._too_long)
                # Short pieces are joined, so that one sent by the letter costs no more to hold.
                last: Any = pieces[-1] if pieces else chunk
                joins = pieces and len(last) < 4096
                pieces = (*pieces[:-1], last + chunk) if joins else (*pieces, chunk)
            elif chunk is FLUSH:
                data = pieces[0][:0].join(pieces) if pieces else ""
                if data if isinstance(data, bytes) else data.strip():
                    whole = (*whole, Document(data, start, end))
                start, pieces = end, ()
            elif chunk:
                raise BadInput(f"give {self._what} as one text, not as words")
        return self.hold(row, tuple.__new__(BufferState, (start, end, pieces, whole)))

    def hold(self, row: int, gathered: BufferState) -> BufferState:
        """Count it as all that the stream now has."""
        start, end, _, whole = gathered
        size = end - (whole[0].start if whole else start)
        more = size - self._held.get(row, 0)
        if more > 0 and self._total + more > MAX_UNANSWERED_SIZE:
            raise ServerFull("the model holds as much unanswered input as it may; try later")
        self._held[row], self._total = size, self._total + more
        return gathered

    def release(self, row: int) -> None:
        self._total -= self._held.pop(row, 0)


class DocumentPipeline(Pipeline):
    """For documents of text, each answered at once."""

    start = BufferState()
    answer_kind: type[Any]

    def __init__(self, what: str, longest: int) -> None:
        self._gatherer = DocumentBuffer(what, longest, "characters")

    @abstractmethod
    def answer(self, documents: list[Document]) -> Columns:
        """The items of each."""

    def release(self, row: int) -> None:
        self._gatherer.release(row)

    def can_save(self, codec_state: BufferState) -> bool:
        return codec_state.start == codec_state.end

    def dump_codec_state(self, codec_state: BufferState) -> bytes:
        return super().dump_codec_state(codec_state.end)

    def parse_codec_state(self, data: bytes, fresh: Any) -> BufferState:
        position = _POSITION.validate_json(data)
        return BufferState(position, position)

    def advance(
        self, arena: Arena, rows: list[int], codec_states: list[Any], inputs: list[list[Chunk]]
    ) -> StepOutput:
        after = list(map(self._gatherer.add, rows, codec_states, inputs))
        documents: list[Document] = []
        room, taken = _CHARS_PER_STEP * self.budget_multiplier, []
        for index, (start, end, pieces, whole) in enumerate(after):
            count = 0
            while count < len(whole) and room > 0:
                room -= len(whole[count].data)
                count += 1
            taken.append(count)
            if count:
                documents += whole[:count]
                left = BufferState(start, end, pieces, whole[count:])
                after[index] = self._gatherer.hold(rows[index], left)
        final = self.answer(documents) if documents else Columns.of(self.answer_kind, [])
        counts = iter(final.counts)
        final = final._replace(counts=[sum(islice(counts, count)) for count in taken])
        is_decoding = [bool(one.whole) for one in after]
        return StepOutput(final, after, is_decoding=is_decoding)
