"""A checkpoint: a stream's state as bytes, which any engine with the same model can take up.

    CRC-32 of the rest | header | arena row (little-endian float32) | carry (JSON)

It covers the input that has been answered. The rest must be fed again, and of the output that this
brings, the engine drops what the client says it already has. A stream's first checkpoint comes as
it opens, and ends after the header: it only ties the stream to its model's weights.
"""

import json
import struct
import zlib
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from recurra.api.config import StreamConfig
from recurra.api.decoding import MODELS_CHOICE, Decoding
from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import (
    MAX_CHECKPOINT_BYTES,
    MAX_CHECKPOINT_EXTRA_BYTES,
    MAX_STATE_BYTES,
    STREAM_CREDIT,
)
from recurra.engine.overlap import Overlap, Prefix, WritesText, diverged
from recurra.engine.streams import UNLIMITED, Checkpoint, Model, Stream
from recurra.kinds.chunks import audio_cost
from recurra.kinds.results import Progress
from recurra.runtime.cuda.device_view import on_host

# A checkpoint is due after this much output or input. A ready word costs 5 or more.
_EVERY_ITEMS, _EVERY_TEXT_COST, _EVERY_AUDIO_S = 256, 1280, 5
# Text at a person's pace is saved sooner. A server holds thousands of such streams, and the time to
# replay them all is their pause when it dies.
_SLOW_S, _SLOW_SHARE = 2.0, 4
# Making and sending a large checkpoint costs as much as several engine steps of its stream, so one
# that is due is put off by a step for each KiB past the first 16, within these two bounds.
_SMALL_BYTES, _BYTES_A_DELAYED_STEP = 16 * 1024, 1024
_MAX_DELAY_STEPS, _MAX_DELAY_COST = 128, 2**22
# The most that is saved in one go, unless it is a single checkpoint.
_BYTES_AT_ONCE, _STREAMS_AT_ONCE = 2**23, 256

_FORMAT = 2
_CRC = struct.Struct("<I")
_HEADERS = {1: struct.Struct("<B32sIIQQ"), 2: struct.Struct("<B32sIIQQI")}


class _Header(NamedTuple):
    format: int
    digest: bytes  # of the model
    version: int
    settings: int  # a CRC-32 of those that shape the result
    position: int
    delivered: int
    numerics: int | None = None  # a CRC-32 of the kind of device and the precision; not in format 1


def check_resumable(model: Model) -> None:
    """Refuse a model whose state is too large for a checkpoint."""
    if (size := model.state_bytes) > MAX_STATE_BYTES:
        raise TooLarge(
            f"model {model.info.reference} has {size:,} bytes of state, and a stream can resume "
            f"with at most {MAX_STATE_BYTES:,}; open it with resuming off (resume_timeout_s=0)"
        )


def set_next(stream: Stream, last_bytes: int | None = None) -> None:
    """Say when the stream's next checkpoint is due, after one of `last_bytes` or as it opens."""
    slow = last_bytes is None or stream.active_at - stream.saved_when > _SLOW_S
    audio, every = stream.config.audio, _EVERY_TEXT_COST // (_SLOW_SHARE if slow else 1)
    stream.saved_when = stream.active_at
    if audio:
        every = min(audio_cost(_EVERY_AUDIO_S * audio.rate * audio.frame_bytes), STREAM_CREDIT // 2)
    stream.saved_at, stream.save_at = stream.position, stream.position + every
    stream.save_after = stream.delivered + _EVERY_ITEMS
    excess = max(0, (last_bytes or stream.queue.model.state_bytes) - _SMALL_BYTES)
    stream.save_delay_steps = min(excess // _BYTES_A_DELAYED_STEP, _MAX_DELAY_STEPS)


def streams_at_once(model: Model) -> int:
    """How many of the model's streams may be saved into one reply."""
    return min(max(1, _BYTES_AT_ONCE // (model.state_bytes or 1)), _STREAMS_AT_ONCE)


def save_due(due: list[Stream]) -> list[Checkpoint]:
    """Save those of one model's `due` streams that need wait no longer. The others stay due."""
    ready = []
    for stream in due:
        if stream.save_delay_steps and stream.position - stream.saved_at < _MAX_DELAY_COST:
            stream.save_delay_steps -= 1
        else:
            ready.append(stream)
    if len(ready) > (most := streams_at_once(due[0].queue.model)):
        ready = sorted(filter(_can_save, ready), key=attrgetter("saved_when"))[:most]
    return save_resting(ready)


def save_resting(streams: list[Stream]) -> list[Checkpoint]:
    """Save each stream that can be saved now, and schedule its next checkpoint."""
    checkpoints, resting = [], list(filter(_can_save, streams))
    for stream, checkpoint in zip(resting, save(resting), strict=True):
        # A carry that is too large now, such as a long utterance's, shrinks when it is answered.
        if len(checkpoint.data) <= stream.queue.model.state_bytes + MAX_CHECKPOINT_EXTRA_BYTES:
            checkpoints.append(checkpoint)
            set_next(stream, len(checkpoint.data))
    return checkpoints


def _can_save(stream: Stream) -> bool:
    at_rest = not stream.is_decoding and stream.overlap is None
    return at_rest and stream.queue.model.pipeline.can_save(stream.codec_state)


def save(streams: list[Stream]) -> list[Checkpoint]:
    """Make each stream's checkpoint. A model's rows come from its device in one copy."""
    checkpoints: list[Checkpoint] = []
    for model, group in groupby(streams, lambda stream: stream.queue.model):
        members = list(group)
        states = on_host(model.arena.gather([stream.row for stream in members]))
        for stream, state in zip(members, np.ascontiguousarray(states, "<f4"), strict=True):
            codec_state = model.pipeline.dump_codec_state(stream.codec_state)
            checkpoints.append(_checkpoint(stream, state.data, codec_state))
    return checkpoints


def on_opening(stream: Stream, resumed_from: bytes) -> list[Checkpoint]:
    """The checkpoint, if any, that a stream's client needs before its first output."""
    if not stream.config.resumable or stream.overlap:
        return []
    if not resumed_from:
        return [_checkpoint(stream, b"", b"")]
    # Its client's checkpoint must name the numerics of whichever replica writes the next text.
    return save([stream]) if isinstance(stream.queue.model.pipeline, WritesText) else []


def _checkpoint(stream: Stream, state: bytes | memoryview, codec_state: bytes) -> Checkpoint:
    model = stream.queue.model
    header = _HEADERS[_FORMAT].pack(
        _FORMAT,
        model.digest,
        model.info.version,
        _settings(stream.config),
        stream.position,
        stream.delivered,
        _numerics(model.info.device, model.info.precision),
    )
    crc = zlib.crc32(codec_state, zlib.crc32(state, zlib.crc32(header)))
    return Checkpoint(
        stream.id, stream.position, b"".join([_CRC.pack(crc), header, state, codec_state])
    )


def version_in(data: bytes) -> int:
    return _header(data).version


def restore(stream: Stream, data: bytes, delivered: int, progress: Progress | None = None) -> None:
    """Carry a newly opened stream on from an untrusted checkpoint, or from its start if `data` is
    empty. `delivered` and `progress` say how much output the client has."""
    model, header = stream.queue.model, _header(data) if data else None
    if header:
        _take_up(stream, header, data)
    if delivered < stream.delivered:
        raise BadInput(f"the checkpoint follows {stream.delivered} results, not only {delivered}")
    stream.credit = UNLIMITED  # what it replays comes on top; its call's limit still holds
    if delivered == stream.delivered:
        return
    if isinstance(model.pipeline, WritesText):
        ours = _numerics(model.info.device, model.info.precision)
        if header and header.numerics is None:
            progress = None  # format 1 may have been made amid an overlap, which spoils that count
        elif header and header.numerics != ours and progress is None:
            raise diverged()
        if progress and progress.unfinished_text:
            prefix = Prefix(progress.passages_done, progress.unfinished_text)
            stream.codec_state = model.pipeline.with_prefix(stream.codec_state, prefix)
    stream.overlap, stream.delivered = Overlap(delivered - stream.delivered, progress), delivered


def _take_up(stream: Stream, header: _Header, data: bytes) -> None:
    model, start = stream.queue.model, _CRC.size + _HEADERS[header.format].size
    if header.digest != model.digest:
        raise BadInput(
            f"the checkpoint is not from model {model.info.reference} as this server has it: the "
            "stream began on other weights"
        )
    if header.settings != _settings(stream.config):
        raise BadInput("the checkpoint is from a stream with another audio format or decoding")
    if len(data) == start and not (header.position or header.delivered):
        return
    _check_size(data, model.state_bytes + MAX_CHECKPOINT_EXTRA_BYTES)
    try:
        state = np.frombuffer(data, "<f4", model.arena.state_size, start)
        codec_state = model.pipeline.parse_codec_state(
            data[start + state.nbytes :], stream.codec_state
        )
        if max(header.position, header.delivered) >= UNLIMITED:
            raise ValueError("too far")
        model.arena.commit([stream.row], state[None].copy())
    except (ValueError, FloatingPointError):
        raise BadInput("the checkpoint holds values that no stream could have") from None
    stream.codec_state, stream.position, stream.delivered = (
        codec_state,
        header.position,
        header.delivered,
    )


def _check_size(data: bytes, limit: int) -> None:
    if len(data) > limit:
        raise TooLarge(f"a checkpoint has {len(data):,} bytes; the limit is {limit:,}")


def _header(data: bytes) -> _Header:
    _check_size(data, MAX_CHECKPOINT_BYTES)
    body = memoryview(data)[_CRC.size :]
    if not body or _CRC.unpack_from(data) != (zlib.crc32(body),):
        raise BadInput("the checkpoint is damaged")
    if (layout := _HEADERS.get(body[0])) is None:
        raise BadInput(f"the checkpoint has format {body[0]}; this release reads up to {_FORMAT}")
    if len(body) < layout.size:
        raise BadInput("the checkpoint is damaged")
    return _Header(*layout.unpack_from(body))


@lru_cache(64)
def _numerics(device: str, precision: str) -> int:
    return zlib.crc32(f"{device.partition(':')[0]} {precision}".encode())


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
