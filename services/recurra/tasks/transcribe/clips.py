"""Loading a corpus's audio on demand, so that the corpus may be larger than memory."""

from collections.abc import Sequence

from recurra.audio.pcm import to_mono
from recurra.audio.resample import Samples, hop_of, resample
from recurra.core.recording import Recording
from recurra.tasks.transcribe.data import Clip

_KEPT_BYTES = 1 << 30


class ClipAudio:
    """The clips' samples by index. They are cached until the cache is full."""

    def __init__(self, clips: Sequence[Clip], hop: int) -> None:
        self._clips, self._hop = clips, hop
        self._kept: dict[int, Samples] = {}
        self._room = _KEPT_BYTES

    def __getitem__(self, index: int) -> Samples:
        """Return a clip's samples in mono, at the model's rate."""
        if index in self._kept:
            return self._kept[index]
        recording = Recording(self._clips[index].audio())
        samples = to_mono(b"".join(recording.blocks()), recording.format)
        samples = resample(samples, hop_of(recording.format.rate), self._hop)
        if samples.nbytes <= self._room:
            self._kept[index], self._room = samples, self._room - samples.nbytes
        return samples
