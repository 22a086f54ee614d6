"""The types of a caller's input, and functions that hand a chunk of any type to its input kind."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cache
from typing import Any

from recurra.core.errors import BadInput
from recurra.kinds.audio import AUDIO, Audio
from recurra.kinds.base import InputKind
from recurra.kinds.image import IMAGE, Image
from recurra.kinds.tensors import TENSORS, Tensors
from recurra.kinds.text import TEXT, WORDS, unknown_input


class Mark(Enum):
    """A chunk that holds no data."""

    FLUSH = "flush"


FLUSH = Mark.FLUSH
"""Ends the word and the sentence, or the utterance."""

Data = str | list[str] | Audio | Image | Tensors  # a whole input
Chunk = str | list[str] | bytes | Tensors | Mark  # a piece of a stream's input
Arrays = Mapping[str, Any]  # a caller may give these in place of `Tensors`
Sent = Chunk | Arrays | Image  # on a stream, an `Image` is any piece of the file


class _KindsByType(dict[type, InputKind]):
    """Finds the kind of a value by its type, or else by a base class of that."""

    def of(self, value: object) -> InputKind:
        for base in type(value).__mro__:
            if base in self:
                return self[base]
        if isinstance(value, bytes):
            raise BadInput("give a file's bytes as Audio(data) or Image(data)")
        raise unknown_input(value)


# Chunks of audio and of images are both bytes, and cost and split alike.
_CHUNK_KINDS = _KindsByType({str: TEXT, list: WORDS, bytes: AUDIO, Tensors: TENSORS})
kind_of_input = _KindsByType(
    {str: TEXT, list: WORDS, Audio: AUDIO, Image: IMAGE, Tensors: TENSORS}
).of
"""Return the kind of a whole input from a caller, who may have passed anything."""


def packed(given: Any) -> Any:
    """Pack a dict of arrays as `Tensors`, and return any other input as it is."""
    return Tensors.of(given) if isinstance(given, dict) else given


def as_chunk(sent: Any) -> Any:
    """Turn what a caller sends on a stream into a chunk."""
    return sent.data if isinstance(sent, Image) else packed(sent)


def cost(chunk: Chunk) -> int:
    """Return the cost of a valid chunk. See `InputKind`."""
    if chunk is FLUSH:
        return 1
    return (_CHUNK_KINDS.get(type(chunk)) or _CHUNK_KINDS.of(chunk)).cost(chunk)


@cache
def cost_functions(kind: InputKind) -> Mapping[type, Callable[[Any], int]]:
    """Map each type of chunk that a model of this kind accepts to the function for its cost."""
    return {Mark: cost, **{one: _CHUNK_KINDS[one].cost for one in kind.chunk_types}}


def checked_cost(chunk: Chunk) -> int:
    """Validate a chunk from a caller, who may have passed anything, and return its cost."""
    if chunk is FLUSH:
        return 1
    return (_CHUNK_KINDS.get(type(chunk)) or _CHUNK_KINDS.of(chunk)).checked_cost(chunk)


def after(chunk: Chunk, spent: int) -> Chunk:
    """Return what is left of a chunk past its first pieces, which cost `spent`."""
    return chunk if chunk is FLUSH else _CHUNK_KINDS.of(chunk).after(chunk, spent)


def split(chunk: Chunk, max_cost: int) -> Sequence[Chunk]:
    """Split a chunk into pieces of at most `max_cost`, which must fit the longest word allowed."""
    return [chunk] if chunk is FLUSH or not chunk else _CHUNK_KINDS.of(chunk).split(chunk, max_cost)
