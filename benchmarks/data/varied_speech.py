"""Any number of different recordings, made from the one in `examples`."""

from pathlib import Path

import numpy as np
import soundfile

SPOKEN = Path(__file__).parents[2] / "examples/spoken.flac"


def varied_speech(count, seconds, seed=0):
    """Return [count, samples] of 16 kHz speech, each row with its own start, speed, gain and noise.

    The samples are floats that 16-bit PCM holds exactly.
    """
    spoken, rate = soundfile.read(SPOKEN)
    rng, times = np.random.default_rng(seed), np.arange(round(seconds * rate))
    rows = []
    for _ in range(count):
        positions = (rng.uniform(0, len(spoken)) + times * rng.uniform(0.8, 1.2)) % len(spoken)
        wave = np.interp(positions, np.arange(len(spoken)), spoken) / np.abs(spoken).max()
        rows.append(
            wave * rng.uniform(0.1, 0.9) + rng.normal(0, rng.uniform(3e-4, 3e-3), len(wave))
        )
    return (np.rint(np.array(rows) * 32768) / 32768).astype(np.float32)


def pcm(wave):
    """Return float samples as 16-bit PCM."""
    return np.rint(wave * 32768).clip(-32768, 32767).astype("<i2").tobytes()
