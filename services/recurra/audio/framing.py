"""Framing: cutting a stream's bytes into whole steps, and those into frames at the model's rate.

A *span* is the bytes of some steps with the context that they need. Its frames are a pure function
of it, and spans overlap, so the only state is the bytes that wait for their step to fill.

A stream is padded with silence before its first sample (the *lead*) and after a flush. A span
leaves that silence out: in the stream's own format, half a second of it can take 50 MB.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from recurra.audio.codec import FRAME_HOPS, STEP_HOPS
from recurra.audio.pcm import SILENCE, to_mono
from recurra.audio.resample import Samples, hop_of, margin, resample_hops
from recurra.audio.utterances import Clock
from recurra.kinds.audio import AudioFormat
from recurra.kinds.base import bytes_cost
from recurra.kinds.chunks import Chunk

_EARLIER_HOPS = FRAME_HOPS - 1

_Counts = NDArray[np.int64]


class Segment(NamedTuple):
    """Consecutive steps of one stream, with no flush between them."""

    stream: int  # the stream's index in the batch
    span: bytes
    steps: int
    first_step: int  # counted from the last flush
    clock: Clock
    flushed: bool  # whether a flush follows it


class Position(NamedTuple):
    """How far a stream has been cut into segments."""

    waiting: bytes = b""  # the next step's left context (step 0 has none), and its start
    origin: int = 0  # the samples a channel that came before the last flush
    steps: int = 0  # cut since then


class Framing:
    """Cuts and frames the audio of one format. Streams with that format share it."""

    def __init__(self, form: AudioFormat, model_hop: int) -> None:
        self.form, self.hop, self._model_hop = form, hop_of(form.rate), model_hop
        self._margin = margin(self.hop, model_hop)
        self._lead = _EARLIER_HOPS * self.hop + self._margin
        self.lead_bytes = self._lead * form.frame_bytes
        """How much of the first step's context comes before the stream's first sample."""
        self.step_bytes = STEP_HOPS * self.hop * form.frame_bytes
        self.step_cost = bytes_cost(self.step_bytes)
        self.context_bytes = self.lead_bytes + self._margin * form.frame_bytes
        self.step_s = STEP_HOPS * self.hop / form.rate

    def cut(
        self, stream: int, at: Position, chunks: list[Chunk], lookahead: int, into: list[Segment]
    ) -> Position:
        """Append the segments that `chunks` complete to `into`, and return the new position.

        At a flush, a segment is given enough steps of silence to cover the model's `lookahead`.
        """
        (data, origin, first), step_bytes, rate = at, self.step_bytes, self.form.rate
        pieces = [data]
        for chunk in chunks:
            if isinstance(chunk, bytes):
                pieces.append(chunk)
                continue
            data, size = b"".join(pieces), self.form.frame_bytes
            whole = len(data) - len(data) % size  # a partial sample waits for the rest of itself
            new = whole - self.lead_bytes if first else whole
            if new or first:
                steps = math.ceil(new / step_bytes) + 1 + lookahead
                end = origin + (first * step_bytes + new) // size
                clock = Clock(origin / rate, self.step_s, end / rate)
                into.append(Segment(stream, data[:whole], steps, first, clock, True))
                origin, first = end, 0
            pieces = [data[whole:]]
        data, lead = b"".join(pieces), 0 if first else self.lead_bytes
        steps = (lead + len(data) - self.context_bytes) // step_bytes
        if steps > 0:
            used = steps * step_bytes - lead
            span = data[: self.context_bytes + used]
            clock = Clock(origin / rate, self.step_s, math.inf)
            into.append(Segment(stream, span, steps, first, clock, False))
            data, first = data[used:], first + steps
        return Position(data, origin, first)

    def silence(self, frames: int) -> bytes:
        """Return `frames` samples a channel of silence, in the stream's format."""
        return SILENCE[self.form.encoding] * (self.form.channels * frames)

    def lead(self) -> bytes:
        """Return the silence before the first sample, in the stream's format."""
        return self.silence(self._lead)

    def frames(
        self, spans: Sequence[bytes], steps: Sequence[int], firsts: Sequence[int]
    ) -> Samples:
        """Return the spans' frames at the model's rate: [STEP_HOPS * sum(steps), frame length].

        `firsts` numbers each span's first step. A span from step 0 lacks its lead, and one that is
        too short for its steps is padded with silence.
        """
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
        """Resample complete spans of `hops` hops each, dropping their margins."""
        if not self._margin:
            return samples
        owners = np.arange(len(hops)).repeat(hops)
        starts = np.arange(len(owners)) * self.hop + owners * (2 * self._margin)
        return resample_hops(samples, starts, self.hop, self._model_hop)

    def _padded(self, samples: Samples, leads: _Counts, lengths: _Counts, hops: _Counts) -> Samples:
        """Pad spans with the silence that they lack, and resample them.

        Only the first hop that is all silence is resampled, and the later ones are copies of it.
        They cannot be zeros, since A-law's silence is not quite zero.
        """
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
