"""Audio as callers give it: raw samples in a stated format, or the bytes of a file."""

from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_CHANNELS, MAX_RECORDING_BYTES, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from recurra.io.files import read_bytes
from recurra.kinds.base import InputKind

# Samples are little-endian, with the channels interleaved.
SAMPLE_BYTES = {"pcm16": 2, "float32": 4, "mulaw": 1, "alaw": 1}


class AudioFormat(NamedTuple):
    rate: int  # in Hz
    encoding: str = "pcm16"
    channels: int = 1

    @property
    def frame_bytes(self) -> int:
        """The size of one sample of every channel."""
        return SAMPLE_BYTES[self.encoding] * self.channels

    def checked(self) -> "AudioFormat":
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


class Audio(NamedTuple):
    """One whole recording."""

    data: bytes
    format: AudioFormat | None = None  # None for a WAV, FLAC, Ogg or MP3 file, which says its own
    name: str = ""  # for messages; it is never sent

    @classmethod
    def read(cls, source: object) -> "Audio":
        """The recording at a path or URL."""
        return cls(read_bytes(str(source), MAX_RECORDING_BYTES), None, str(source))


AUDIO = InputKind("audio")
