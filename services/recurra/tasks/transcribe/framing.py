"""From a stream's bytes to the frames of whole steps, at the model's rate.

A *span* is the bytes of some steps with the context that they need. Its frames are a pure function
of it, and spans overlap, so the only state is the bytes that wait for their step to fill.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from recurra.core.audio import AudioFormat
from recurra.tasks.pcm import SILENCE, to_mono
from recurra.tasks.resample import Samples, hop_of, margin, resample_hops
from recurra.tasks.transcribe.codec import FRAME_HOPS, STEP_HOPS

_EARLIER_HOPS = FRAME_HOPS - 1


class Framing:
    def __init__(self, form: AudioFormat, model_hop: int) -> None:
        self.form, self._hop, self._model_hop = form, hop_of(form.rate), model_hop
        self._margin = margin(self._hop, model_hop)
        self._silence = SILENCE[form.encoding] * form.channels
        self.lead = self._silence * (_EARLIER_HOPS * self._hop + self._margin)
        """What stands before a stream's first sample."""
        self.step_bytes = STEP_HOPS * self._hop * form.frame_bytes
        self.context_bytes = len(self.lead) + self._margin * form.frame_bytes
        self.step_s = STEP_HOPS * self._hop / form.rate

    def filled(self, data: bytes, steps: int) -> bytes:
        """A span of `steps`, from whole frames of samples and then silence."""
        missing = self.context_bytes + steps * self.step_bytes - len(data)
        return data + self._silence * (missing // len(self._silence))

    def frames(self, spans: list[bytes], steps: list[int]) -> Samples:
        """[STEP_HOPS * sum(steps), frame length]"""
        samples, hop = to_mono(b"".join(spans), self.form), self._model_hop
        counts, spans_before = np.array(steps) * STEP_HOPS, np.arange(len(steps))
        if self._margin:
            owners = spans_before.repeat(counts + _EARLIER_HOPS)
            starts = np.arange(len(owners)) * self._hop + owners * (2 * self._margin)
            samples = resample_hops(samples, starts, self._hop, hop)
        owners = spans_before.repeat(counts)
        shape = samples.size // hop - _EARLIER_HOPS, FRAME_HOPS * hop
        every = as_strided(samples, shape, (hop * samples.itemsize, samples.itemsize))
        return np.asarray(every[np.arange(len(owners)) + owners * _EARLIER_HOPS])
