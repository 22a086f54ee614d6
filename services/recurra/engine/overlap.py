"""Making a resumed stream continue the sentence that its client has the start of.

A replica of another precision might write that sentence differently, so its decoder is forced to
repeat the delivered text. `recurra.kinds.base.Overlap` then drops the repeat.
"""

from abc import abstractmethod
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.engine.pipeline import CodecStateT, Pipeline


class Prefix(NamedTuple):
    """The delivered start of a sentence, which a resumed stream must write again."""

    sentences_before: int  # how many the stream completes before it
    text: str


class WritesText(Pipeline[CodecStateT]):
    """A pipeline that delivers each sentence in parts, as it writes it."""

    @abstractmethod
    def with_prefix(self, codec_state: CodecStateT, prefix: Prefix) -> CodecStateT:
        """Return the codec state of a stream that writes `prefix`, or else raises `diverged`."""


def diverged() -> BadInput:
    """Return the error of a stream whose delivered text this replica cannot write again."""
    return BadInput(
        "the stream cannot resume here: this server's precision or device differs from the last "
        "one's, and it cannot continue the text that was delivered; send that input again"
    )
