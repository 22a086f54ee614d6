"""Splits a stream's chunks into whole sentences, for tasks that process a sentence at a time."""

from typing import Annotated, NamedTuple

from pydantic import Field

from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.tokens import Boundary
from recurra.text import segmentation

MAX_SENTENCE_CHARS = 2000
MAX_LINE_BREAKS = 10_000

Offset = Annotated[int, Field(ge=0, lt=2**62)]  # a position in a stream, as a checkpoint holds it


class Sentence(NamedTuple):
    """A sentence, and its span in the stream. Checkpoints store the fields in this order."""

    text: Annotated[str, Field(max_length=MAX_SENTENCE_CHARS)] = ""  # with single spaces
    start: Offset = 0
    end: Offset = 0
    line_breaks: Annotated[int, Field(ge=0, le=MAX_LINE_BREAKS)] = 0  # before it
    boundary: Boundary = Boundary.SENTENCE


class SplitterState(NamedTuple):
    """What the splitter keeps between chunks. Checkpoints store the fields in this order."""

    position: Offset = 0  # how many characters have arrived
    held: Annotated[str, Field(max_length=segmentation.WINDOW)] = ""  # not yet a final word
    sentence: Sentence = Sentence()  # the unfinished one


def chunk_text(chunk: Chunk) -> str:
    """Return a chunk as raw text. Each pre-tokenised word is followed by a space."""
    assert not isinstance(chunk, bytes)
    return "" if chunk is FLUSH else chunk if isinstance(chunk, str) else " ".join([*chunk, ""])


def read(state: SplitterState, chunks: list[Chunk]) -> tuple[SplitterState, list[Sentence]]:
    """Consume `chunks`, and return the next state and the sentences that they complete."""
    position, held, sentence = state
    done: list[Sentence] = []
    for chunk in chunks:
        new = chunk_text(chunk)
        text, offset = held + new, position - len(held)
        position += len(new)
        words: list[str] = []
        starts: list[int] = []
        ends: list[int] = []
        held = segmentation.scan(text, offset, chunk is FLUSH, words, starts, ends)
        if chunk is FLUSH:
            ends.append(len(words))
        first, counted = 0, 0  # the next word, and how much of `text` its line breaks cover
        for last in (*ends, None):
            for word, start in zip(words[first:last], starts[first:last], strict=True):
                gap = " " if start > sentence.end else ""
                if len(sentence.text) + len(gap) + len(word) > MAX_SENTENCE_CHARS:
                    done.append(sentence)
                    sentence = Sentence(boundary=Boundary.FORCED)
                if not sentence.text:
                    sentence = _count_line_breaks(sentence, text[counted : start - offset])
                    sentence, gap = sentence._replace(start=start), ""
                grown, end = sentence.text + gap + word, start + len(word)
                sentence = Sentence(
                    grown, sentence.start, end, sentence.line_breaks, sentence.boundary
                )
                counted = end - offset
            if last is not None and sentence.text:
                done.append(sentence)
                sentence = Sentence()
            first = last or 0
        if not sentence.text:
            sentence = _count_line_breaks(sentence, text[counted : len(text) - len(held)])
    return SplitterState(position, held, sentence), done


def _count_line_breaks(sentence: Sentence, gap: str) -> Sentence:
    """Add the line breaks in `gap` to those that precede a sentence."""
    line_breaks = min(sentence.line_breaks + gap.count("\n"), MAX_LINE_BREAKS)
    return sentence._replace(line_breaks=line_breaks)
