"""A checkpoint: a stream's state as bytes, which any engine with the same model can take up.

    CRC-32 of the rest | header | arena row (little-endian float32) | carry (JSON)

It covers the input that has been answered. The rest must be fed again, and of the output that this
brings, the engine drops what the client says it already has.
"""

import json
import struct
import zlib
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from recurra.core.chunks import audio_cost
from recurra.core.config import StreamConfig
from recurra.core.decoding import MODELS_CHOICE, Decoding
from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_CHECKPOINT_BYTES, STREAM_CREDIT
from recurra.engine.streams import Checkpoint, Stream
from recurra.runtime.rows import on_host

# A checkpoint is due after this much output or input. A ready word costs 5 or more.
_EVERY_ITEMS, _EVERY_TEXT_COST, _EVERY_AUDIO_S = 256, 1280, 5
# Text at a person's pace is saved sooner. A server holds thousands of such streams, and the time to
# replay them all is their pause when it dies.
_SLOW_S, _SLOW_SHARE = 2.0, 4
_FORMAT = 1
_CRC = struct.Struct("<I")
_HEADER = struct.Struct("<B32sIIQQ")


class _Header(NamedTuple):
    format: int
    digest: bytes  # of the model
    version: int
    settings: int  # a CRC-32 of those that shape the result
    position: int
    delivered: int


def set_next(stream: Stream, *, first: bool = False) -> None:
    """Say when the stream's next checkpoint is due."""
    slow = first or stream.active_at - stream.saved_when > _SLOW_S
    audio, every = stream.config.audio, _EVERY_TEXT_COST // (_SLOW_SHARE if slow else 1)
    stream.saved_when = stream.active_at
    if audio:
        every = min(audio_cost(_EVERY_AUDIO_S * audio.rate * audio.frame_bytes), STREAM_CREDIT // 2)
    stream.saved_at, stream.save_at = stream.position, stream.position + every
    stream.save_after = stream.delivered + _EVERY_ITEMS


def save(streams: list[Stream]) -> list[Checkpoint]:
    """Each model's rows come from its device at once."""
    checkpoints: list[Checkpoint] = []
    for model, group in groupby(streams, lambda stream: stream.lane.model):
        members = list(group)
        states = on_host(model.arena.gather([stream.row for stream in members]))
        checkpoints += map(
            _checkpoint, members, map(np.ndarray.tobytes, states.astype("<f4", copy=False))
        )
    return checkpoints


def _checkpoint(stream: Stream, state: bytes) -> Checkpoint:
    model, settings = stream.lane.model, _settings(stream.config)
    header = _FORMAT, model.digest, model.info.version, settings, stream.position, stream.delivered
    body = _HEADER.pack(*header) + state + model.pipeline.dump_carry(stream.carry)
    return Checkpoint(stream.id, stream.position, _CRC.pack(zlib.crc32(body)) + body)


def version_in(data: bytes) -> int:
    return _header(data).version


def restore(stream: Stream, data: bytes, delivered: int) -> None:
    """Carry a newly opened stream on from an untrusted checkpoint, or from its start if `data` is
    empty. `delivered` is how much output the client has."""
    if data:
        _take_up(stream, data)
    if delivered < stream.delivered:
        raise BadInput(f"the checkpoint follows {stream.delivered} results, not only {delivered}")
    stream.repeats = delivered - stream.delivered
    # What it replays comes on top.
    stream.credit = 2 * STREAM_CREDIT + stream.lane.model.pipeline.longest_unsaved


def _take_up(stream: Stream, data: bytes) -> None:
    model, header, start = stream.lane.model, _header(data), _CRC.size + _HEADER.size
    if header.digest != model.digest:
        raise BadInput(f"the checkpoint is not from model {model.info.reference}")
    if header.settings != _settings(stream.config):
        raise BadInput("the checkpoint is from a stream with another audio format or decoding")
    try:
        state = np.frombuffer(data, "<f4", model.arena.state_size, start)
        carry = model.pipeline.parse_carry(data[start + state.nbytes :], stream.carry)
        if max(header.position, header.delivered) >= 2**62:
            raise ValueError("too far")
        model.arena.commit([stream.row], state[None].copy())
    except (ValueError, FloatingPointError):
        raise BadInput("the checkpoint holds values that no stream could have") from None
    stream.carry, stream.position, stream.delivered = carry, header.position, header.delivered


def _header(data: bytes) -> _Header:
    if len(data) > MAX_CHECKPOINT_BYTES:
        raise TooLarge(
            f"a checkpoint has {len(data):,} bytes; the limit is {MAX_CHECKPOINT_BYTES:,}"
        )
    body = memoryview(data)[_CRC.size :]
    if len(body) < _HEADER.size or _CRC.unpack_from(data) != (zlib.crc32(body),):
        raise BadInput("the checkpoint is damaged")
    header = _Header._make(_HEADER.unpack_from(body))
    if header.format != _FORMAT:
        raise BadInput(f"the checkpoint has format {header.format}; this release reads {_FORMAT}")
    return header


@lru_cache(64)
def _settings(config: StreamConfig) -> int:
    """Only those that were set count, so that a new setting spoils no checkpoint."""
    values: tuple[Any, ...] = config.decoding
    given = {
        name: float(value) if isinstance(usual, float) else value
        for name, value, usual in zip(Decoding._fields, values, MODELS_CHOICE, strict=True)
        if value != usual
    }
    return zlib.crc32(json.dumps([given, config.audio], sort_keys=True).encode())
