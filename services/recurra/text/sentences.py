"""Whole sentences from a stream's chunks, for tasks that take a sentence at a time."""

from typing import Annotated, NamedTuple

from pydantic import Field

from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.tokens import Boundary
from recurra.text import segmentation

MAX_SENTENCE_CHARS = 2000
MAX_LINE_BREAKS = 10_000

Offset = Annotated[int, Field(ge=0, lt=2**62)]


class Sentence(NamedTuple):
    text: Annotated[str, Field(max_length=MAX_SENTENCE_CHARS)] = ""  # with single spaces
    start: Offset = 0
    end: Offset = 0
    line_breaks: Annotated[int, Field(ge=0, le=MAX_LINE_BREAKS)] = 0  # before it
    boundary: Boundary = Boundary.SENTENCE


class SplitterState(NamedTuple):
    """How far a stream has been read."""

    position: Offset = 0
    held: Annotated[str, Field(max_length=segmentation.WINDOW)] = ""  # not yet a settled word
    sentence: Sentence = Sentence()  # the open one


def read(reading: SplitterState, chunks: list[Chunk]) -> tuple[SplitterState, list[Sentence]]:
    """The sentences that `chunks` complete. Ready words count as text with a space after each."""
    position, held, sentence = reading
    done: list[Sentence] = []
    for chunk in chunks:
        assert not isinstance(chunk, bytes)
        new = "" if chunk is FLUSH else chunk if isinstance(chunk, str) else " ".join([*chunk, ""])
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
                    sentence = _after(sentence, text[counted : start - offset])._replace(
                        start=start
                    )
                    gap = ""
                grown, end = sentence.text + gap + word, start + len(word)
                sentence, counted = (
                    Sentence(grown, sentence.start, end, *sentence[3:]),
                    end - offset,
                )
            if last is not None and sentence.text:
                done.append(sentence)
                sentence = Sentence()
            first = last or 0
        if not sentence.text:
            sentence = _after(sentence, text[counted : len(text) - len(held)])
    return SplitterState(position, held, sentence), done


def _after(sentence: Sentence, gap: str) -> Sentence:
    return sentence._replace(
        line_breaks=min(sentence.line_breaks + gap.count("\n"), MAX_LINE_BREAKS)
    )
