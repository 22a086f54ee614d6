"""A tagger's carry, and the words of a batch's chunks."""

from typing import Annotated, Any

from pydantic import Field

from recurra.core.limits import MAX_WORD_CHARS
from recurra.kinds.chunks import FLUSH
from recurra.kinds.tokens import Boundary
from recurra.tasks.tag.segmenter import Found, Held
from recurra.text import segmentation
from recurra.text.sentences import Offset

NONE, SENTENCE, FORCED = map(int, Boundary)

Text = Annotated[str, Field(max_length=MAX_WORD_CHARS)]
Edge = Annotated[int, Field(ge=NONE, le=FORCED)]
CodecState = tuple[
    Offset,  # how much input has come
    Annotated[str, Field(max_length=segmentation.WINDOW)]
    | Held,  # text that is not yet a settled word
    list[Text],  # words that wait for their label
    list[Offset],  # and where each starts
    Edge,  # the boundary before the next word to go out
]


class Words:
    """A batch's words in columns, stream after stream."""

    __slots__ = ("boundaries", "counts", "starts", "texts")

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.starts: list[int] = []
        self.boundaries: dict[int, int] = {}  # by a word's index, where there is one
        self.counts: list[int] = []

    def read(self, codec_state: CodecState, chunks: list[Any], ends: list[int]) -> tuple[int, Any]:
        """Add one stream's waiting and new words, and to `ends` the index after each sentence.
        Returns the first two parts of its next carry."""
        held: Any
        position, held, waiting, waiting_starts, _ = codec_state
        texts, starts = self.texts, self.starts
        texts += waiting
        starts += waiting_starts
        for after, chunk in enumerate(chunks, 1):
            if isinstance(chunk, str):
                ended = after < len(chunks) and chunks[after] is FLUSH  # spares a second scan
                held = segmentation.scan(
                    held + chunk, position - len(held), ended, texts, starts, ends
                )
                position += len(chunk)
                continue
            if type(chunk) is Found:
                if chunk.ends:
                    ends += [len(texts) + end for end in chunk.ends]
                texts += chunk.words
                starts += chunk.starts
                position, held = chunk.position, chunk.held
                continue
            if held and chunk:
                held = segmentation.scan(held, position - len(held), True, texts, starts, ends)
            if chunk is FLUSH:
                ends.append(len(texts))
                continue
            texts += chunk
            for word in chunk:
                starts.append(position)
                position += len(word) + 1
        return position, held

    def hold_back(self, first: int) -> tuple[list[str], list[int]]:
        """Take out the words from `first` on."""
        held = self.texts[first:], self.starts[first:]
        del self.texts[first:], self.starts[first:]
        return held
