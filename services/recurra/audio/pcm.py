"""Decoding raw samples of any supported encoding into mono floats in [-1, 1]."""

import numpy as np

from recurra.audio.resample import Samples
from recurra.core.errors import BadInput
from recurra.kinds.audio import AudioFormat

SILENCE = {"pcm16": b"\0\0", "float32": b"\0\0\0\0", "mulaw": b"\xff", "alaw": b"\xd5"}
_LOUDEST = 16.0  # floats may overshoot, but not so far as 16-bit values that were never scaled


def _g711(flipped: int, mu: bool) -> Samples:
    """Return the decoding table of mu-law or A-law. `flipped` has the bits that it inverts."""
    code = np.arange(256) ^ flipped
    exponent, mantissa = code >> 4 & 7, code & 15
    if mu:
        size = ((mantissa * 8 + 132) << exponent) - 132
    else:
        size = np.where(exponent, (mantissa * 8 + 132) << exponent, mantissa * 16 + 8)
    return np.asarray(np.where(code >> 7 == mu, -size, size) / 32768, np.float32)


_TABLES = {"mulaw": _g711(0xFF, True), "alaw": _g711(0x55, False)}


def to_mono(data: bytes, form: AudioFormat) -> Samples:
    """Decode whole frames of interleaved samples, and average their channels."""
    samples: Samples
    if form.encoding == "pcm16":
        samples = np.frombuffer(data, "<i2") * np.float32(1 / 32768)
    elif form.encoding == "float32":
        samples = np.frombuffer(data, "<f4")
        peak = np.abs(samples).max(initial=0)
        if not np.isfinite(peak):
            raise BadInput("the audio has a sample that is NaN or infinite")
        if peak > _LOUDEST:
            raise BadInput(f"the audio has a sample of {peak:.3g}; floats run from -1 to 1")
    else:
        samples = _TABLES[form.encoding].take(np.frombuffer(data, np.uint8))
    if form.channels > 1:
        first, *others = samples.reshape(-1, form.channels).T
        samples = sum(others, first) * np.float32(1 / form.channels)
    return samples
