"""A stream's state as bytes, which any engine with the same model can take up.

    CRC-32 of the rest | format | model digest | arena row (little-endian float32) | carry (JSON)

A snapshot covers the input that has been answered. The rest must be fed again.
"""

import struct
import zlib

import numpy as np

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_MESSAGE_BYTES
from recurra.engine.streams import Stream

_FORMAT = 1
_CRC = struct.Struct("<I")
_HEADER = struct.Struct("<B32s")


def save(stream: Stream) -> bytes:
    model = stream.lane.model
    state = model.arena.gather([stream.row]).astype("<f4").tobytes()
    carry = model.pipeline.dump_carry(stream.carry)
    body = _HEADER.pack(_FORMAT, model.digest) + state + carry
    return _CRC.pack(zlib.crc32(body)) + body


def restore(stream: Stream, snapshot: bytes) -> None:
    """Give a newly opened stream the saved state. The snapshot is untrusted."""
    model, body = stream.lane.model, snapshot[_CRC.size :]
    sized = _HEADER.size <= len(body) <= MAX_MESSAGE_BYTES
    if not sized or _CRC.unpack_from(snapshot) != (zlib.crc32(body),):
        raise BadInput("the saved state is damaged")
    if _HEADER.unpack_from(body) != (_FORMAT, model.digest):
        raise BadInput(f"the saved state is not from model {model.info.reference} on this release")
    try:
        state = np.frombuffer(body, "<f4", model.arena.state_size, _HEADER.size)
        carry = model.pipeline.parse_carry(body[_HEADER.size + state.nbytes :], stream.carry)
        model.arena.commit([stream.row], state[None])
    except (ValueError, FloatingPointError) as error:
        raise BadInput("the saved state holds values that no stream could have") from error
    stream.carry = carry
