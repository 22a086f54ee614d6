"""Checking a recording by its header, and decoding it a block at a time."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from recurra.core.errors import BadInput, RecurraError, TooLarge
from recurra.core.limits import MAX_RECORDING_S, MAX_RECORDING_SAMPLES
from recurra.kinds.audio import Audio, AudioFormat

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


class Allowance:
    """How much audio one request has brought."""

    def __init__(self) -> None:
        self._seconds = self._samples = 0.0

    def spend(self, frames: int, form: AudioFormat) -> None:
        self._seconds += frames / form.rate
        self._samples += frames * form.channels
        if self.share > 1:
            raise TooLarge(
                f"{self._seconds:,.0f} s of audio in {self._samples:,.0f} samples is past the "
                f"limit of {MAX_RECORDING_S} s and {MAX_RECORDING_SAMPLES:,} samples; stream it"
            )

    @property
    def share(self) -> float:
        return max(self._seconds / MAX_RECORDING_S, self._samples / MAX_RECORDING_SAMPLES)


class Recording:
    """`audio` as raw samples in `format`. With no `allowance` it may be of any length."""

    def __init__(self, audio: Audio, allowance: Allowance | None = None) -> None:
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
        """The samples of the whole, or of some `frames` from `start`."""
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
    """A WAV file on standard input, decoded as it arrives. The thread that reads it closes it."""
    stack = ExitStack()
    file = stack.enter_context(_opened(sys.stdin.fileno()))

    def blocks() -> Iterator[bytes]:
        with stack:
            while block := _read(file, file.samplerate // 50):
                yield block

    return _format(file), blocks()


class _Bytes(io.BytesIO):
    def seek(self, offset: int, whence: int = 0, /) -> int:
        return super().seek(offset if whence else max(0, offset), whence)  # a damaged file's doing


@cache
def _reader() -> Any:
    import soundfile

    class InOrder(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # or soundfile seeks after every read, which damages an MP3's next frame

    return InOrder


@contextmanager
def _opened(source: io.BytesIO | int) -> Iterator[Any]:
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
    short = _SHORT_WAV.search(file.extra_info)
    if (short and int(short[1]) < _PIPED_WAV_BYTES) or _SHORT_OTHER.search(file.extra_info):
        raise BadInput("the audio file is truncated")
