"""Stream checkpoints: a stream's state as bytes, which any engine with the same model can restore.

    CRC-32 of the rest | header | arena row (little-endian float32) | codec state (JSON)

A checkpoint covers the input that has been answered. The client replays the rest, and the engine
drops any resulting output that the client says it already has. A stream's first checkpoint comes as
it opens, and ends after the header: it only ties the stream to its model's weights.
"""

import json
import struct
import zlib
from functools import lru_cache
from itertools import compress, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from recurra.api.config import StreamConfig
from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import (
    MAX_CHECKPOINT_BYTES,
    MAX_CHECKPOINT_EXTRA_BYTES,
    MAX_STATE_BYTES,
    STREAM_CREDIT,
)
from recurra.engine.overlap import Prefix, WritesText, diverged
from recurra.engine.streams import UNLIMITED, Checkpoint, Model, Stream
from recurra.kinds.base import Overlap, Progress, bytes_cost
from recurra.runtime.cuda.device_view import on_host

# A checkpoint is due after this much output or input. A pre-tokenised word costs 5 or more.
_EVERY_ITEMS, _EVERY_TEXT_COST, _EVERY_AUDIO_S = 256, 1280, 5
# Text at a person's pace is saved sooner. A server holds thousands of such streams, and the time to
# replay them all is their pause when it dies.
_SLOW_S, _SLOW_DIVISOR = 2.0, 4
# Making and sending a large checkpoint costs as much as several engine steps of its stream, so one
# that is due is put off by a step for each KiB past the first 16, within these two bounds.
_SMALL_BYTES, _BYTES_PER_DELAY = 16 * 1024, 1024
_MAX_DELAY_STEPS, _MAX_DELAY_COST = 128, 2**22
# A recogniser's work grows with its audio, so this much of it pays for a checkpoint. Any more would
# only lengthen the replay, which is the stream's pause when its server dies.
_MAX_UNSAVED_AUDIO_S = 10
# The most that is saved in one go, unless it is a single checkpoint.
_BYTES_AT_ONCE, _STREAMS_AT_ONCE = 2**23, 256

_FORMAT = 2
_CRC = struct.Struct("<I")
_HEADERS = {1: struct.Struct("<B32sIIQQ"), 2: struct.Struct("<B32sIIQQI")}


class Header(NamedTuple):
    """The fixed fields at the start of a checkpoint, in their stored order."""

    format: int
    digest: bytes  # `Model.digest`
    version: int
    settings: int  # a CRC-32 of the stream's settings that affect its results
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


def schedule_next(stream: Stream, last_bytes: int | None = None) -> None:
    """Set when the stream's next checkpoint is due.

    `last_bytes` is the size of the checkpoint just made, or None for a stream that is opening.
    """
    slow = last_bytes is None or stream.active_at - stream.saved_time > _SLOW_S
    audio, every = stream.config.audio, _EVERY_TEXT_COST // (_SLOW_DIVISOR if slow else 1)
    stream.saved_time = stream.active_at
    if audio:
        every = min(bytes_cost(_EVERY_AUDIO_S * audio.rate * audio.frame_bytes), STREAM_CREDIT // 2)
    stream.saved_position, stream.save_at_position = stream.position, stream.position + every
    stream.save_at_delivered = stream.delivered + _EVERY_ITEMS
    excess = max(0, (last_bytes or stream.queue.model.state_bytes) - _SMALL_BYTES)
    stream.save_delay_steps = min(excess // _BYTES_PER_DELAY, _MAX_DELAY_STEPS)


def streams_at_once(model: Model) -> int:
    """Return how many of the model's streams may be saved into one reply."""
    return min(max(1, _BYTES_AT_ONCE // (model.state_bytes or 1)), _STREAMS_AT_ONCE)


def save_due(due: list[Stream]) -> list[Checkpoint]:
    """Checkpoint those of one model's `due` streams whose delay is over. The others stay due."""
    ready = []
    for stream in due:
        if stream.save_delay_steps and stream.position - stream.saved_position < _max_cost(stream):
            stream.save_delay_steps -= 1
        else:
            ready.append(stream)
    if len(ready) > (most := streams_at_once(due[0].queue.model)):
        ready = sorted(filter(_can_save, ready), key=attrgetter("saved_time"))[:most]
    return save_where_possible(ready)


def _max_cost(stream: Stream) -> int:
    """Return the cost of unsaved input past which a stream's checkpoint is put off no longer."""
    if audio := stream.config.audio:
        return min(
            _MAX_DELAY_COST, bytes_cost(_MAX_UNSAVED_AUDIO_S * audio.rate * audio.frame_bytes)
        )
    return _MAX_DELAY_COST


def save_where_possible(streams: list[Stream]) -> list[Checkpoint]:
    """Save each stream that can be saved now, and schedule its next checkpoint."""
    checkpoints, savable = [], list(filter(_can_save, streams))
    for stream, checkpoint in zip(savable, save(savable), strict=True):
        # An oversized codec state, such as a long utterance's, shrinks once that is finalised.
        if len(checkpoint.data) <= stream.queue.model.state_bytes + MAX_CHECKPOINT_EXTRA_BYTES:
            checkpoints.append(checkpoint)
            schedule_next(stream, len(checkpoint.data))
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
            checkpoints.append(_encode(stream, state.data, codec_state))
    return checkpoints


def on_opening(stream: Stream, resumed_from: bytes) -> list[Checkpoint]:
    """Return the checkpoint, if any, that a stream's client needs before its first output."""
    if not stream.config.resumable or stream.overlap:
        return []
    if not resumed_from:
        return [_encode(stream, b"", b"")]
    # Its client's checkpoint must name the numerics of whichever replica writes the next text.
    return save([stream]) if isinstance(stream.queue.model.pipeline, WritesText) else []


def _encode(stream: Stream, state: bytes | memoryview, codec_state: bytes) -> Checkpoint:
    """Join a header and the serialised state into a checksummed checkpoint."""
    model = stream.queue.model
    header = _HEADERS[_FORMAT].pack(
        _FORMAT,
        model.digest,
        model.info.version,
        _settings_crc(stream.config),
        stream.position,
        stream.delivered,
        _numerics_crc(model.info.device, model.info.precision),
    )
    crc = zlib.crc32(codec_state, zlib.crc32(state, zlib.crc32(header)))
    return Checkpoint(
        stream.id, stream.position, b"".join([_CRC.pack(crc), header, state, codec_state])
    )


def version_in(data: bytes) -> int:
    """Return the version number of the model that a checkpoint was made with."""
    return parse_header(data).version


def restore(stream: Stream, data: bytes, delivered: int, progress: Progress | None = None) -> None:
    """Restore a newly opened stream from an untrusted checkpoint.

    If `data` is empty, the stream replays from its start. `delivered` and `progress` say how much
    output the client already has, which the stream will not send again.
    """
    model, header = stream.queue.model, parse_header(data) if data else None
    state = load_state(stream, header, data) if header else None
    if state is not None and commit_states([stream], [state]):
        raise impossible_values()
    if delivered < stream.delivered:
        raise BadInput(f"the checkpoint follows {stream.delivered} results, not only {delivered}")
    stream.credit = UNLIMITED  # replayed input may exceed the usual credit; the call's limit holds
    if delivered == stream.delivered:
        return
    if isinstance(model.pipeline, WritesText):
        ours = _numerics_crc(model.info.device, model.info.precision)
        if header and header.numerics is None:
            progress = None  # format 1 may date from within an overlap, where its count is wrong
        elif header and header.numerics != ours and progress is None:
            raise diverged()
        if progress and progress.unfinished_text:
            prefix = Prefix(progress.passages_done, progress.unfinished_text)
            stream.codec_state = model.pipeline.with_prefix(stream.codec_state, prefix)
    stream.overlap, stream.delivered = Overlap(delivered - stream.delivered, progress), delivered


def load_state(stream: Stream, header: Header, data: bytes) -> memoryview | None:
    """Validate a checkpoint against the stream's model and settings, and load its codec state.

    Returns its recurrent state for `commit_states`, or None if the stream is at its start.
    """
    model, start = stream.queue.model, _CRC.size + _HEADERS[header.format].size
    if header.digest != model.digest:
        raise BadInput(
            f"the checkpoint is not from model {model.info.reference} as this server has it: the "
            "stream began on other weights"
        )
    if header.settings != _settings_crc(stream.config):
        raise BadInput("the checkpoint is from a stream with another audio format or decoding")
    if len(data) == start and not (header.position or header.delivered):
        return None
    _check_size(data, model.state_bytes + MAX_CHECKPOINT_EXTRA_BYTES)
    end = start + model.state_bytes
    if len(data) < end or max(header.position, header.delivered) >= UNLIMITED:
        raise impossible_values()
    try:
        stream.codec_state = model.pipeline.parse_codec_state(data[end:], stream.codec_state)
    except ValueError:
        raise impossible_values() from None
    stream.position, stream.delivered = header.position, header.delivered
    return memoryview(data)[start:end]


def commit_states(streams: list[Stream], states: list[memoryview]) -> list[Stream]:
    """Write the loaded recurrent states of one model's streams to its arena, in one copy.

    Returns the streams that were left out, because their state is not finite.
    """
    arena = streams[0].queue.model.arena
    table = np.frombuffer(bytearray().join(states), "<f4").reshape(len(streams), arena.state_size)
    finite = np.isfinite(table).all(1).tolist()
    rows = [stream.row for stream in compress(streams, finite)]
    if rows:
        arena.commit(rows, table if len(rows) == len(streams) else table[finite])
    return [stream for stream, is_finite in zip(streams, finite, strict=True) if not is_finite]


def impossible_values() -> BadInput:
    """Return the error for a checkpoint whose checksum holds, but whose contents do not."""
    return BadInput("the checkpoint holds values that no stream could have")


def _check_size(data: bytes, limit: int) -> None:
    if len(data) > limit:
        raise TooLarge(f"a checkpoint has {len(data):,} bytes; the limit is {limit:,}")


def parse_header(data: bytes) -> Header:
    """Check a checkpoint's size, checksum and format, and return its header."""
    _check_size(data, MAX_CHECKPOINT_BYTES)
    body = memoryview(data)[_CRC.size :]
    if not body or _CRC.unpack_from(data) != (zlib.crc32(body),):
        raise BadInput("the checkpoint is damaged")
    if (layout := _HEADERS.get(body[0])) is None:
        raise BadInput(f"the checkpoint has format {body[0]}; this release reads up to {_FORMAT}")
    if len(body) < layout.size:
        raise BadInput("the checkpoint is damaged")
    return Header(*layout.unpack_from(body))


@lru_cache(64)
def _numerics_crc(device: str, precision: str) -> int:
    """Identify what affects a replica's rounding: the kind of device, and the precision."""
    return zlib.crc32(f"{device.partition(':')[0]} {precision}".encode())


@lru_cache(64)
def _settings_crc(config: StreamConfig) -> int:
    """Identify a stream's audio format and decoding settings.

    Defaults are left out, so that adding a setting to the product invalidates no checkpoint.
    """
    values: tuple[Any, ...] = config.decoding
    given = {
        name: float(value) if isinstance(usual, float) else value
        for name, value, usual in zip(Decoding._fields, values, DEFAULT_DECODING, strict=True)
        if value != usual
    }
    return zlib.crc32(json.dumps([given, config.audio], sort_keys=True).encode())
