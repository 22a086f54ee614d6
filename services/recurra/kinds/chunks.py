"""A stream's input: raw text, ready words, bytes, tensors or a flush. Also what each costs.

Cost is the protocol's measure of input. It bounds queues and is the unit of credit.
The pieces of a split chunk cost together what the chunk did.
"""

from collections.abc import Mapping, Sequence
from enum import Enum
from itertools import accumulate
from typing import Any

from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_TENSORS_BYTES, MAX_WORD_CHARS
from recurra.kinds.audio import Audio
from recurra.kinds.image import Image
from recurra.kinds.tensors import Tensors

_WORD_COST = 4
_BYTES_A_COST = 32
_TENSORS_COST = 16  # each such chunk is a run of the model, however small


class Mark(Enum):
    FLUSH = "flush"


FLUSH = Mark.FLUSH
"""Ends the word and the sentence, or the utterance."""

Data = str | list[str] | Audio | Image | Tensors  # a whole input
Chunk = str | list[str] | bytes | Tensors | Mark
Arrays = Mapping[str, Any]  # a caller may give these in place of `Tensors`
Sent = Chunk | Arrays | Image  # on a stream, an `Image` is any piece of the file


def packed(given: Any) -> Any:
    return Tensors.of(given) if isinstance(given, dict) else given


def as_chunk(sent: Any) -> Any:
    return sent.data if isinstance(sent, Image) else packed(sent)


def cost(chunk: Chunk) -> int:
    if isinstance(chunk, list):
        return len("".join(chunk)) + _WORD_COST * len(chunk) or 1
    if isinstance(chunk, bytes):
        return audio_cost(len(chunk))
    if isinstance(chunk, Tensors):
        return audio_cost(len(chunk.data)) + _TENSORS_COST * bool(chunk.layout)
    return 1 if chunk is FLUSH else len(chunk) or 1


def audio_cost(size: int) -> int:
    return -(-size // _BYTES_A_COST) or 1


def checked_cost(chunk: Chunk) -> int:
    """The cost of a chunk from a caller, who may have passed anything."""
    if isinstance(chunk, Tensors):
        check_size(len(chunk.data))
        return cost(chunk)
    try:
        if chunk is not FLUSH and not isinstance(chunk, bytes):
            str.encode("".join(chunk) if isinstance(chunk, list) else chunk)
    except TypeError:
        raise BadInput(
            f"input is a str, a list of str, bytes or a dict of arrays, not {chunk!r:.60}"
        ) from None
    except UnicodeEncodeError as error:
        raise BadInput(f"the text has a lone surrogate at position {error.start}") from None
    return cost(chunk)


def check_size(size: int) -> None:
    """Of a chunk of tensors, which cannot be split."""
    if size > MAX_TENSORS_BYTES:
        raise TooLarge(f"a chunk of tensors has {size:,} bytes; the limit is {MAX_TENSORS_BYTES:,}")


def after(chunk: Chunk, spent: int) -> Chunk:
    """What is left of a chunk past the pieces of it that cost `spent`."""
    if isinstance(chunk, list):
        costs = accumulate([len(word) + _WORD_COST for word in chunk])
        return [word for word, total in zip(chunk, costs, strict=True) if total > spent]
    if chunk is FLUSH or isinstance(chunk, Tensors):
        return chunk
    return chunk[spent:] if isinstance(chunk, str) else chunk[spent * _BYTES_A_COST :]


def split(chunk: Chunk, max_cost: int) -> Sequence[Chunk]:
    """Pieces that each cost at most `max_cost`, which must fit the longest word allowed. Tensors
    stay whole."""
    if chunk is FLUSH or not chunk or isinstance(chunk, Tensors):
        return [chunk]
    if not isinstance(chunk, list):
        size = max_cost if isinstance(chunk, str) else max_cost * _BYTES_A_COST
        return [chunk[start : start + size] for start in range(0, len(chunk), size)]
    pieces: list[list[str]] = [[]]
    room = max_cost
    for word in chunk:
        if len(word) > MAX_WORD_CHARS:
            raise TooLarge(f"a word has {len(word)} characters; the limit is {MAX_WORD_CHARS}")
        if len(word) + _WORD_COST > room:
            pieces.append([])
            room = max_cost
        pieces[-1].append(word)
        room -= len(word) + _WORD_COST
    return pieces
