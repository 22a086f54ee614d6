"""The state that a caller of `Step` keeps: a stream checkpoint, and what is needed to reopen it.

    format | CRC-32 of the model's name | audio format | checkpoint

Callers store these, so a later release must go on reading them. The checkpoint's own checksum of
its stream's settings covers the audio format.
"""

import struct
import zlib
from functools import lru_cache
from typing import NamedTuple

from recurra.api.steps import check_state_size
from recurra.core.errors import BadInput
from recurra.engine import checkpointing
from recurra.kinds.audio import AudioFormat

_FORMAT = 1
_PREFIX = struct.Struct("<BII8sB")  # format, name, sample rate or 0, encoding, channels
_DAMAGED = "the state is damaged, or is not one that Step returned"


class SavedState(NamedTuple):
    """A state whose checksum holds. Its values are yet to be checked against its model."""

    audio: AudioFormat | None
    header: checkpointing.Header
    checkpoint: bytes


@lru_cache(64)
def prefix_of(name: str, audio: AudioFormat | None) -> bytes:
    """Return what goes before the checkpoint in a state of the model `name`."""
    rate, encoding, channels = audio or (0, "", 0)
    return _PREFIX.pack(_FORMAT, _name_crc(name), rate, encoding.encode(), channels)


def parse_state(data: bytes, name: str) -> SavedState:
    """Take apart an untrusted state, which must be of the model `name`."""
    check_state_size(len(data))
    checkpoint = data[_PREFIX.size :]
    try:
        header = checkpointing.parse_header(checkpoint)
    except BadInput as error:
        raise BadInput(f"{_DAMAGED} ({error})") from None
    return SavedState(_audio_in(data[: _PREFIX.size], name), header, checkpoint)


@lru_cache(64)
def _audio_in(prefix: bytes, name: str) -> AudioFormat | None:
    """Validate a state's prefix, and return its audio format."""
    number, name_crc, rate, encoding, channels = _PREFIX.unpack(prefix)
    if number != _FORMAT:
        raise BadInput(f"the state has format {number}; this release reads up to {_FORMAT}")
    if name_crc != _name_crc(name):
        raise BadInput(f"the state is from another model than {name!r:.110}")
    encoding = encoding.rstrip(b"\0").decode(errors="replace")
    if not (rate or encoding or channels):
        return None
    try:
        return AudioFormat(rate, encoding, channels).checked()
    except BadInput:
        raise BadInput(_DAMAGED) from None


def _name_crc(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))
