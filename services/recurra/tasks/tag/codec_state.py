"""A tagger's codec state, and collecting the words of a batch's chunks.

Checkpoints store the fields of each named tuple here in order.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from recurra.core.limits import MAX_WORD_CHARS
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.tokens import Boundary
from recurra.text import segmentation
from recurra.text.sentences import Offset

NONE, SENTENCE, FORCED = map(int, Boundary)

Word = Annotated[str, Field(max_length=MAX_WORD_CHARS)]
BoundaryValue = Annotated[int, Field(ge=NONE, le=FORCED)]


class PendingLine(NamedTuple):
    """The learned segmenter's progress through a line that has not ended."""

    text: str  # from the start of the first word that is not final
    decided: int  # how many of its characters the network has read
    state: bytes  # the network's recurrent state, as little-endian float32


class TaggerState(NamedTuple):
    """The input that a stream holds back."""

    position: Offset  # how many characters have arrived
    held: Annotated[str, Field(max_length=segmentation.WINDOW)] | PendingLine  # not yet a word
    waiting: list[Word]  # words whose labels are not final
    waiting_starts: list[Offset]
    boundary: BoundaryValue  # before the next word to be output


class EntityWord(NamedTuple):
    """A labelled word, which is held back until its entity ends."""

    text: Word
    start: Offset
    label: Annotated[int, Field(ge=0)]
    score: Annotated[float, Field(ge=0, le=1)]
    boundary: BoundaryValue


class EntityTaggerState(NamedTuple):
    """The input and the unfinished entity that a unidirectional entity tagger holds back."""

    tagger: TaggerState
    entity: list[EntityWord]


class SegmentedText:
    """A run of a stream's raw text, up to a flush, pre-tokenised words or the end of its input.

    It replaces those chunks in the stream's input, and the learned segmenter fills in its words.
    """

    def __init__(self, line: PendingLine, position: int, ended: bool) -> None:
        self.line, self.ended = line, ended
        self.position = position  # of its end in the stream
        self.held: PendingLine | str = ""  # what is left to segment, unless it has `ended`
        self.words: list[str] = []
        self.starts: list[int] = []
        self.ends: list[int] = []  # how many of the words precede each end of a sentence


TaggerInput = Sequence[Chunk | SegmentedText]


class Words:
    """A batch's words in columns, stream after stream."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.starts: list[int] = []
        self.boundaries: dict[int, int] = {}  # by a word's index, where there is one
        self.counts: list[int] = []  # of each stream's words

    def read(
        self, state: TaggerState, chunks: TaggerInput, ends: list[int]
    ) -> tuple[int, PendingLine | str]:
        """Append one stream's waiting and new words, and to `ends` the index after each sentence.

        Returns the `position` and `held` of the stream's next state.
        """
        position, held, texts, starts = state.position, state.held, self.texts, self.starts
        texts += state.waiting
        starts += state.waiting_starts
        for after, chunk in enumerate(chunks, 1):
            if isinstance(chunk, str):
                assert isinstance(held, str)  # a learned segmenter would have replaced the chunk
                ended = after < len(chunks) and chunks[after] is FLUSH  # spares a second scan
                offset, position = position - len(held), position + len(chunk)
                held = segmentation.scan(held + chunk, offset, ended, texts, starts, ends)
                continue
            if isinstance(chunk, SegmentedText):
                if chunk.ends:
                    ends += [len(texts) + end for end in chunk.ends]
                texts += chunk.words
                starts += chunk.starts
                position, held = chunk.position, chunk.held
                continue
            if held and chunk and isinstance(held, str):
                held = segmentation.scan(held, position - len(held), True, texts, starts, ends)
            if chunk is FLUSH:
                ends.append(len(texts))
                continue
            assert isinstance(chunk, list)
            texts += chunk
            for word in chunk:
                starts.append(position)
                position += len(word) + 1
        return position, held

    def hold_back(self, first: int) -> tuple[list[str], list[int]]:
        """Remove the words from index `first` on, and return them with their starts."""
        held = self.texts[first:], self.starts[first:]
        del self.texts[first:], self.starts[first:]
        return held
