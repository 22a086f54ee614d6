"""The settings that a stream is opened with."""

from typing import NamedTuple

from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.kinds.audio import AudioFormat


class StreamConfig(NamedTuple):
    """A stream's settings, which hold for its whole life."""

    finals_only: bool = False
    decoding: Decoding = DEFAULT_DECODING
    audio: AudioFormat | None = None  # set for a stream of audio, and for no other
    resumable: bool = False  # it gets checkpoints

    def checked(self) -> "StreamConfig":
        """Validate the settings, and return them in a hashable form."""
        if self.decoding is DEFAULT_DECODING and self.audio is None:
            return self
        audio = self.audio and self.audio.checked()
        return self._replace(decoding=self.decoding.checked(), audio=audio)
