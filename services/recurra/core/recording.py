"""Audio formats; checking a recording by its header, and decoding it a block at a time."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

from recurra.core.errors import BadInput, RecurraError, TooLarge
from recurra.core.limits import (
    MAX_CHANNELS,
    MAX_RECORDING_S,
    MAX_RECORDING_SAMPLES,
    MAX_SAMPLE_RATE,
    MIN_SAMPLE_RATE,
)

SAMPLE_BYTES = {"pcm16": 2, "float32": 4, "mulaw": 1, "alaw": 1}
"""The size of a sample in each encoding."""
_BLOCK_BYTES = 1 << 14
_CONTAINERS = {"WAV", "WAVEX", "RF64", "FLAC", "OGG", "MP3"}
_UNSTATED = 2**62  # libsndfile gives more frames than this for a file that states no length
# libsndfile reads a short file as far as it goes, and says so only in its log. A WAV file that was
# written to a pipe has a size of about 2**31 or 2**32 in place of its own.
_SHORT_WAV = re.compile(r"^data : (\d+) \(should be", re.MULTILINE)
_SHORT_OTHER = re.compile(r"end-of-stream|Junk after the last page|value from 'ds64'", re.I)
_PIPED_WAV_BYTES = 0x7FFF0000
_MP3_LENGTH = re.compile(rb"(Xing|Info)\0\0\0")
_MP3_TAG_BYTES = 8192


class AudioFormat(NamedTuple):
    """The format of raw samples. They are little-endian, with the channels interleaved."""

    rate: int  # in Hz
    encoding: str = "pcm16"
    channels: int = 1

    @property
    def frame_bytes(self) -> int:
        """The size of one sample of every channel."""
        return SAMPLE_BYTES[self.encoding] * self.channels

    def checked(self) -> "AudioFormat":
        """Return this format, or raise `BadInput` if it is not supported."""
        rate, encoding, channels = self
        if encoding not in SAMPLE_BYTES:
            raise BadInput(f"the encoding is {encoding!r}; choose from: {', '.join(SAMPLE_BYTES)}")
        if not isinstance(rate, int) or not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
            raise BadInput(
                f"the sample rate is {rate!r} Hz; it must be from {MIN_SAMPLE_RATE} to "
                f"{MAX_SAMPLE_RATE}"
            )
        if not isinstance(channels, int) or not 1 <= channels <= MAX_CHANNELS:
            raise BadInput(f"the audio has {channels!r} channels; it may have 1 to {MAX_CHANNELS}")
        return self


class Allowance:
    """Counts the audio of one request against the limits on its length."""

    def __init__(self) -> None:
        self._seconds = self._samples = 0.0

    def spend(self, frames: int, form: AudioFormat) -> None:
        """Count more frames, and raise `TooLarge` if they pass a limit."""
        self._seconds += frames / form.rate
        self._samples += frames * form.channels
        if self.fraction_used > 1:
            raise TooLarge(
                f"{self._seconds:,.0f} s of audio in {self._samples:,.0f} samples is past the "
                f"limit of {MAX_RECORDING_S} s and {MAX_RECORDING_SAMPLES:,} samples; stream it"
            )

    @property
    def fraction_used(self) -> float:
        """How near the request is to its nearer limit, where 1 is at it."""
        return max(self._seconds / MAX_RECORDING_S, self._samples / MAX_RECORDING_SAMPLES)


class Recording:
    """Decodes an `Audio` to raw samples in `format`, after checking its header.

    `frames` is its length, or None if the file does not state one. With no `allowance` it may be of
    any length.
    """

    def __init__(
        self, audio: tuple[bytes, AudioFormat | None, str], allowance: Allowance | None = None
    ) -> None:
        data, form, self._name = audio
        if not isinstance(data, bytes):
            raise BadInput(f"audio is bytes, not {data!r:.60}")
        if data.startswith(b"RIFF") and b"data\0\0\0\0" in data[:200]:  # a recorder that was killed
            data = data.replace(b"data\0\0\0\0", b"data\xff\xff\xff\xff", 1)
        self._data, self._raw, self._allowance = data, form is not None or not data, allowance
        self.frames: int | None
        with _named(self._name):
            if self._raw:
                self.format = (form or AudioFormat(16_000)).checked()
                self.frames = len(data) // self.format.frame_bytes
            else:
                with _opened(_Bytes(data)) as file:
                    self.format, self.frames = _format(file), file.frames
                    _check_whole(file)
                    if file.frames > _UNSTATED:
                        self.frames = None
            if allowance and self.frames:
                allowance.spend(self.frames, self.format)

    def blocks(self, start: int = 0, frames: int | None = None) -> Iterator[bytes]:
        """Yield blocks of samples: of the whole recording, or of `frames` frames from `start`."""
        size, data = self.format.frame_bytes, self._data
        if self._raw:
            data = data[start * size : None if frames is None else (start + frames) * size]
            yield from (data[at : at + _BLOCK_BYTES] for at in range(0, len(data), _BLOCK_BYTES))
            return
        source, done = _Bytes(data), start
        with _named(self._name), _opened(source) as file:
            if start:
                file.seek(start)
            end = _UNSTATED if frames is None else start + frames
            while block := _read(file, min(_BLOCK_BYTES // size, end - done)):
                done += len(block) // size
                if self._allowance and self.frames is None:
                    self._allowance.spend(len(block) // size, self.format)
                yield block
            if done == end:
                return
            if file.format == "MP3" and not _MP3_LENGTH.search(data):
                # Its length is a guess from the first frame's bit rate, and decoding stops there.
                if len(data) - source.tell() > _MP3_TAG_BYTES:
                    raise BadInput("the MP3 file does not state its length; save it again")
            elif done < (self.frames or 0):
                raise BadInput("the audio file is truncated")


def piped() -> tuple[AudioFormat, Iterator[bytes]]:
    """Decode a WAV file on standard input as it arrives. The thread that reads it closes it."""
    stack = ExitStack()
    file = stack.enter_context(_opened(sys.stdin.fileno()))

    def blocks() -> Iterator[bytes]:
        with stack:
            while block := _read(file, file.samplerate // 50):
                yield block

    return _format(file), blocks()


class _Bytes(io.BytesIO):
    """A file in memory that allows a seek to before its start, which a damaged header causes."""

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return super().seek(offset if whence else max(0, offset), whence)


@cache
def _reader() -> Any:
    """Return the class that reads audio files, importing soundfile on first use."""
    import soundfile

    class InOrder(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # or soundfile seeks after every read, which damages an MP3's next frame

    return InOrder


@contextmanager
def _opened(source: io.BytesIO | int) -> Iterator[Any]:
    """Open an audio file, and turn libsndfile's errors into ours."""
    try:
        file = _reader()(source, closefd=False)
    except RuntimeError:
        raise BadInput("not a WAV, FLAC, Ogg or MP3 file, or its header is damaged") from None
    with file:
        if file.format not in _CONTAINERS:
            raise BadInput(f"the audio is {file.format}; save it as WAV, FLAC, Ogg or MP3")
        try:
            yield file
        except RuntimeError as error:
            raise BadInput(f"the audio file is truncated or damaged: {error}") from None


@contextmanager
def _named(name: str) -> Iterator[None]:
    """Start the message of any error with the recording's name."""
    try:
        yield
    except RecurraError as error:
        raise type(error)(f"{name}: {error}" if name else str(error)) from None


def _format(file: Any) -> AudioFormat:
    encoding = "pcm16" if file.subtype == "PCM_16" else "float32"
    return AudioFormat(file.samplerate, encoding, file.channels).checked()


def _read(file: Any, frames: int) -> bytes:
    return bytes(file.read(frames, "int16" if file.subtype == "PCM_16" else "float32"))


def _check_whole(file: Any) -> None:
    """Refuse a file that libsndfile's log shows to be truncated."""
    short = _SHORT_WAV.search(file.extra_info)
    if (short and int(short[1]) < _PIPED_WAV_BYTES) or _SHORT_OTHER.search(file.extra_info):
        raise BadInput("the audio file is truncated")
