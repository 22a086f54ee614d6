"""The audio that an imported recogniser is checked on, as its encoder's windows."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from recurra.audio import fbank
from recurra.audio.framing import Framing, Position, Segment
from recurra.audio.imported import ImportedModel
from recurra.core.recording import AudioFormat, Recording
from recurra.kinds.audio import Audio
from recurra.kinds.chunks import FLUSH
from recurra.runtime.session import Array, Graph

_CLIP_S, MAX_CLIPS = 5, 24
_NOISE_CLIPS, _NOISE_S, _NOISE_LEVELS_A_S = 3, 3, 10

Clip = tuple[bytes, AudioFormat]


def clips_of(sources: Iterable[str]) -> list[Clip]:
    """Cut recordings into short clips, reading no more of them than a check needs."""

    def clips() -> Iterator[Clip]:
        for source in sources:
            recording = Recording(Audio.read(source))
            form, frames = recording.format, _CLIP_S * recording.format.rate
            data = b"".join(recording.blocks(0, MAX_CLIPS * frames))
            size = frames * form.frame_bytes
            yield from ((data[at : at + size], form) for at in range(0, len(data), size))

    return list(islice(clips(), MAX_CLIPS))


def noise() -> list[Clip]:
    """Make clips of noise whose level varies, which are long enough to fill an encoder's caches."""
    random, shape = np.random.default_rng(0), (_NOISE_CLIPS, _NOISE_S * _NOISE_LEVELS_A_S)
    samples = random.normal(size=(*shape, fbank.SAMPLE_RATE // _NOISE_LEVELS_A_S))
    samples *= 10 ** random.uniform(-3, -1, (*shape, 1))
    form = AudioFormat(fbank.SAMPLE_RATE, "float32")
    return [(clip.astype("<f4").tobytes(), form) for clip in samples]


def windows_of(clip: Clip, features: Graph, model: ImportedModel) -> Array:
    """Return the windows that serving would give the encoder: [windows, frames, mels]."""
    data, form = clip
    framing, segments = Framing(form, fbank.HOP), list[Segment]()
    framing.cut(0, Position(), [data, FLUSH], model.flush_steps, segments)
    frames = framing.frames([segments[0].span], [segments[0].steps], [0])
    fbank.mirror_start(frames)
    (x,) = features.run(["features"], {"frames": frames[fbank.UNUSED_FRAMES :]})
    windows = sliding_window_view(x, model.window_frames, 0)[:: model.shift_frames]
    return np.ascontiguousarray(windows.swapaxes(1, 2))
