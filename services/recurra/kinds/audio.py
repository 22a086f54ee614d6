"""Audio input: raw samples in a stated format, or the bytes of an audio file."""

from collections.abc import Mapping
from typing import NamedTuple

from recurra.core.limits import MAX_RECORDING_BYTES
from recurra.core.recording import SAMPLE_BYTES, Allowance, AudioFormat, Recording
from recurra.io.files import read_bytes
from recurra.kinds.base import BYTES_PER_SIZE, REQUEST_SIZE, InputKind

__all__ = ["AUDIO", "SAMPLE_BYTES", "Audio", "AudioFormat"]


class Audio(NamedTuple):
    """One whole recording."""

    data: bytes
    format: AudioFormat | None = None  # None for a WAV, FLAC, Ogg or MP3 file, which says its own
    name: str = ""  # for error messages; it is never sent

    @classmethod
    def read(cls, source: object) -> "Audio":
        """Read the recording at a path or URL."""
        return cls(read_bytes(str(source), MAX_RECORDING_BYTES), None, str(source))


class _AudioKind(InputKind):
    """A chunk is raw samples, in the format that its stream was opened with."""

    def request_size(self, data: Audio) -> int:
        allowance = Allowance()
        recording = self.prepare(data, allowance)
        size = len(data.data) // BYTES_PER_SIZE
        if recording.frames is None:  # it may need a request's whole allowance
            return max(size, REQUEST_SIZE)
        return 1 + max(size, int(allowance.fraction_used * REQUEST_SIZE))

    def prepare(self, data: Audio, allowance: Allowance) -> Recording:
        return Recording(data._replace(name=""), allowance)  # the caller names the input in errors

    def from_body(self, body: bytes, dtypes: Mapping[str, str]) -> Audio:
        return Audio(body)


AUDIO = _AudioKind("audio", "audio in a stated format")
