"""From a stream's bytes to the frames of whole steps, at the model's rate.

A *span* is the bytes of some steps with the context that they need. Its frames are a pure function
of it, and spans overlap, so the only state is the bytes that wait for their step to fill.

Silence stands before a stream's first sample and after a flush. A span leaves it out: in the
stream's own format, half a second of it can take 50 MB.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from recurra.audio.codec import FRAME_HOPS, STEP_HOPS
from recurra.audio.pcm import SILENCE, to_mono
from recurra.audio.resample import Samples, hop_of, margin, resample_hops
from recurra.kinds.audio import AudioFormat
from recurra.kinds.chunks import audio_cost

_EARLIER_HOPS = FRAME_HOPS - 1

_Counts = NDArray[np.int64]


class Framing:
    def __init__(self, form: AudioFormat, model_hop: int) -> None:
        self.form, self.hop, self._model_hop = form, hop_of(form.rate), model_hop
        self._margin = margin(self.hop, model_hop)
        self._lead = _EARLIER_HOPS * self.hop + self._margin
        self.lead_bytes = self._lead * form.frame_bytes
        """How much of the first step's context comes before the stream's first sample."""
        self.step_bytes = STEP_HOPS * self.hop * form.frame_bytes
        self.step_cost = audio_cost(self.step_bytes)
        self.context_bytes = self.lead_bytes + self._margin * form.frame_bytes
        self.step_s = STEP_HOPS * self.hop / form.rate

    def silence(self, frames: int) -> bytes:
        return SILENCE[self.form.encoding] * (self.form.channels * frames)

    def lead(self) -> bytes:
        """The silence before the first sample, in the stream's format."""
        return self.silence(self._lead)

    def frames(self, spans: list[bytes], steps: list[int], firsts: list[int]) -> Samples:
        """[STEP_HOPS * sum(steps), frame length]. `firsts` numbers each span's first step. A span
        from step 0 has no lead, and one that is too short for its steps ends in silence."""
        data, hop = b"".join(spans), self._model_hop
        samples, counts = to_mono(data, self.form), np.array(steps) * STEP_HOPS
        if len(data) == len(spans) * self.context_bytes + sum(steps) * self.step_bytes:
            samples = self._resampled(samples, counts + _EARLIER_HOPS)
        else:
            lengths = np.array(list(map(len, spans))) // self.form.frame_bytes
            leads = np.where(firsts, 0, self._lead)
            samples = self._padded(samples, leads, lengths, counts + _EARLIER_HOPS)
        owners = np.arange(len(steps)).repeat(counts)
        shape = samples.size // hop - _EARLIER_HOPS, FRAME_HOPS * hop
        every = as_strided(samples, shape, (hop * samples.itemsize, samples.itemsize))
        return np.asarray(every[np.arange(len(owners)) + owners * _EARLIER_HOPS])

    def _resampled(self, samples: Samples, hops: _Counts) -> Samples:
        """The hops of whole spans at the model's rate, without their margins."""
        if not self._margin:
            return samples
        owners = np.arange(len(hops)).repeat(hops)
        starts = np.arange(len(owners)) * self.hop + owners * (2 * self._margin)
        return resample_hops(samples, starts, self.hop, self._model_hop)

    def _padded(self, samples: Samples, leads: _Counts, lengths: _Counts, hops: _Counts) -> Samples:
        """The same for spans that lack their silence. Only the first hop that is all silence is
        resampled, and the later ones are copies of it. (A-law's silence is not quite zero.)"""
        distinct = np.minimum(hops, -(-(leads + lengths) // self.hop) + 1)
        sizes = distinct * self.hop + 2 * self._margin
        padded = to_mono(self.silence(1), self.form).repeat(sizes.sum())
        starts, taken = sizes.cumsum() - sizes + leads, 0
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            padded[start : start + length] = samples[taken : taken + length]
            taken += length
        copies = np.ones(distinct.sum(), np.int64)
        copies[distinct.cumsum() - 1] += hops - distinct
        return self._resampled(padded, distinct).reshape(-1, self._model_hop).repeat(copies, 0)
