"""Dropping the output that a resumed stream makes again, and that its client already has.

A replica with another precision or processor may decide a close call the other way. It may then
split the replayed input into other tokens or utterances, or write a sentence of another length, so
a count of results can point at the wrong place. A client's `Progress` gives the place in terms that
every replica agrees on. The count serves the other kinds of result, and clients that send no more.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

from recurra.core.errors import BadInput
from recurra.engine.pipeline import CodecStateT, Pipeline
from recurra.kinds.columns import output_size
from recurra.kinds.passages import Passage
from recurra.kinds.results import Progress, without_first
from recurra.kinds.tokens import Boundary, Token
from recurra.kinds.utterances import Utterance


class Prefix(NamedTuple):
    """The delivered start of a sentence, which a resumed stream must write again."""

    sentences_before: int  # how many the stream completes before it
    text: str


class WritesText(Pipeline[CodecStateT]):
    """A pipeline that delivers each sentence in parts, as it writes it."""

    @abstractmethod
    def with_prefix(self, codec_state: CodecStateT, prefix: Prefix) -> CodecStateT:
        """Return the carry of a stream that writes `prefix`, or else fails with `diverged`."""


def diverged() -> BadInput:
    """The error of a stream whose delivered text this replica cannot write again."""
    return BadInput(
        "the stream cannot resume here: this server's precision or device differs from the last "
        "one's, and it cannot continue the text that was delivered; send that input again"
    )


class Overlap:
    """What is still to be dropped from one resumed stream's output."""

    def __init__(self, size: int, progress: Progress | None) -> None:
        self._size = size  # in the units of `output_size`
        self._progress = progress
        self._sentences = progress.passages_done if progress else 0
        self._characters = len(progress.unfinished_text) if progress else 0
        self.passed = False
        """Whether all further output is new to the client."""

    def trim(self, finals: list[Any]) -> list[Any]:
        """Return the part of the stream's next `finals` that its client lacks."""
        if not finals:
            return finals
        kind, progress = type(finals[0]), self._progress
        if progress and kind is Token:
            return self._tokens_after(finals, progress.text_end)
        if progress and kind is Utterance:
            return self._utterances_after(finals, progress.audio_end_s)
        if progress and kind is Passage:
            return self._passages_after(finals)
        size, self._size = self._size, self._size - output_size(finals)
        self.passed = self._size <= 0
        return without_first(finals, size)

    def _tokens_after(self, tokens: list[Token], end: int) -> list[Token]:
        self.passed = tokens[-1].end >= end
        kept = [token for token in tokens if token.end > end]
        if kept and kept[0].start < end:  # the last replica split this word
            text = kept[0].text[end - kept[0].start :]
            kept[0] = kept[0]._replace(text=text, start=end, boundary=Boundary.NONE)
        return kept

    def _utterances_after(self, utterances: list[Utterance], end_s: float) -> list[Utterance]:
        kept = []
        for utterance in utterances:
            if self.passed:
                kept.append(utterance)
                continue
            self._size -= 1  # the count tells apart utterances that end at the same instant
            self.passed = utterance.end_s > end_s or (utterance.end_s == end_s and self._size <= 0)
            words = tuple(w for w in utterance.words if (w.start_s + w.end_s) / 2 > end_s)
            if words == utterance.words:
                kept.append(utterance)
            elif words:  # the last replica heard a pause in this one
                text = (" " if " " in utterance.text else "").join([word.text for word in words])
                start_s = words[0].start_s
                kept.append(
                    utterance._replace(text=text, start_s=start_s, words=words, alternatives=())
                )
        return kept

    def _passages_after(self, passages: list[Passage]) -> list[Passage]:
        kept = []
        for passage in passages:
            if self._sentences:
                self._sentences -= passage.done
            elif self._characters:
                text = passage.text[self._characters :]
                left = max(0, self._characters - len(passage.text))
                self._characters = 0 if passage.done else left
                if text or passage.done:
                    kept.append(passage._replace(text=text, boundary=Boundary.NONE))
            else:
                kept.append(passage)
        self.passed = not (self._sentences or self._characters)
        return kept
