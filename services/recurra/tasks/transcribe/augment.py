"""Training audio: clips packed end to end in rows, and augmented with speed, gain, echo and noise.

All rows are equally long, so none is padded, and the network gets what a stream brings: one
utterance after another, with silence or noise between them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recurra.audio.codec import FRAME_HOPS, STEP_HOPS, STEP_S
from recurra.audio.resample import HOPS_PER_S, Samples, resample
from recurra.tasks.transcribe.clips import ClipAudio
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.tasks.transcribe.splice import Splicer, peak

_SHORTEST_ROW_S = 6.0
_MEAN_GAP_S = 0.15
_OPEN_ROWS = 8
_NOISE_COLOURS, _NOISE_S = 16, 20


class Placement(NamedTuple):
    """Where a clip lies in its row, and at what speed."""

    clip: int
    hop: int  # how many of its samples make a hop, which sets its speed
    start: int  # in steps
    steps: int


class Row(NamedTuple):
    """One training sequence: several clips, and the seed of its augmentation."""

    clips: list[Placement]
    steps: int  # before the look-ahead
    seed: int


def lay_out(
    seconds: NDArray[np.float64], hop: int, recipe: TranscribeRecipe, rng: np.random.Generator
) -> list[list[Row]]:
    """Pack clips of these durations into rows, each once, and return an epoch's batches."""
    change = int(hop * recipe.speed_change)
    hops = rng.integers(hop - change, hop + change + 1, len(seconds))
    steps = (np.ceil(seconds * hop / hops / STEP_S).astype(int) + 1).tolist()
    slowest = np.ceil(seconds.max() * hop / (hop - change) / STEP_S) + 1
    length = int(max(_SHORTEST_ROW_S / STEP_S, slowest))
    gaps = rng.exponential(_MEAN_GAP_S / STEP_S, len(seconds)).astype(int).tolist()
    rows: list[list[int]] = []
    room: list[int] = []
    for clip in rng.permutation(len(seconds)).tolist():
        recent = range(max(0, len(rows) - _OPEN_ROWS), len(rows))
        row = next((row for row in recent if room[row] >= steps[clip]), len(rows))
        if row == len(rows):
            rows.append([])
            room.append(length)
        rows[row].append(clip)
        room[row] -= steps[clip] + gaps[clip]

    def place(clips: list[int]) -> Row:
        sizes = np.array([steps[clip] for clip in clips])
        # Uneven gaps, so that some clips touch each other or an end, and some pauses are long.
        fractions = rng.dirichlet([0.4] * (len(clips) + 1))[:-1].cumsum()
        starts = np.rint(fractions * (length - sizes.sum())).astype(int) + sizes.cumsum() - sizes
        pairs = zip(clips, starts.tolist(), strict=True)
        placed = [Placement(clip, int(hops[clip]), start, steps[clip]) for clip, start in pairs]
        return Row(placed, length, int(rng.integers(2**63)))

    size = max(1, min(round(recipe.batch_s / STEP_S / length), len(rows) // 16))
    return [list(map(place, rows[at : at + size])) for at in range(0, len(rows), size)]


class Label(NamedTuple):
    """The transcript of the audio that was put at a `Placement`."""

    words: list[str]
    offset: int | None  # of the clip in its row, in hops; None if it gave way to spliced words


class Augmenter:
    """Renders rows as augmented waveforms, and augments their features."""

    def __init__(
        self, audio: ClipAudio, words: Sequence[list[str]], hop: int, recipe: TranscribeRecipe
    ) -> None:
        self._audio, self._hop, self._recipe = audio, hop, recipe
        self._words, self.splicer = words, Splicer(audio, words, hop)
        rng = np.random.default_rng(recipe.seed)
        self._noises = [_noise(_NOISE_S * HOPS_PER_S * hop, rng) for _ in range(_NOISE_COLOURS)]

    def waves(self, batch: list[Row], starts: Tensor) -> tuple[Samples, list[list[Label]]]:
        """Render a batch as [rows, samples], padded as a stream is, with each row's labels.

        `starts` is the splicer's table of word boundaries.
        """
        recipe, hop, rng = self._recipe, self._hop, np.random.default_rng(batch[0].seed)
        before, step = (FRAME_HOPS - 1) * hop, STEP_HOPS * hop
        size = before + (batch[0].steps + recipe.lookahead) * step
        waves = np.zeros((len(batch), size), np.float32)
        labels: list[list[Label]] = [[] for _ in batch]
        for padded, row, contents in zip(waves, batch, labels, strict=True):
            wave = padded[before : before + batch[0].steps * step]
            for clip, speed_hop, start, steps in row.clips:
                spliced = None
                if rng.random() < recipe.splicing:
                    spliced = self.splicer.splice(starts, clip, speed_hop, steps * step, rng)
                samples, words = spliced or (
                    resample(self._audio[clip], speed_hop, hop)[: steps * step],
                    self._words[clip],
                )
                at = start * step + rng.integers(steps * step - len(samples) + 1)
                contents.append(Label(words, None if spliced else int(at) // hop))
                scale = _amplitude(rng.uniform(-8, 0)) / peak(samples)
                wave[at : at + len(samples)] = samples * np.float32(scale)
            if rng.random() < recipe.echo:
                wave[:] = _reverberated(wave, hop * HOPS_PER_S, rng)
            if rng.random() < recipe.noise:
                noise = self._noises[rng.integers(_NOISE_COLOURS)]
                noise = np.resize(np.roll(noise, rng.integers(len(noise))), len(wave))
                wave += noise * np.float32(_amplitude(rng.uniform(-70, -28)))
            wave *= np.float32(_amplitude(rng.uniform(-1.3, 0.1) * recipe.gain_db))
        return waves.clip(-1, 1, out=waves), labels

    def equalised(self, power: Tensor) -> Tensor:
        """Give each row a random, smooth frequency response. `power` is [rows, frames, mels]."""
        orders = torch.arange(1, 6, device=power.device)[:, None]
        ripples = torch.cos(orders * torch.linspace(0, torch.pi, power.shape[2]).to(power)) / orders
        gains = torch.randn(len(power), 1, len(orders)).to(power)
        decibels = gains @ ripples * self._recipe.tone_db
        return power * torch.pow(10, decibels / 10)

    def masked(self, features: Tensor) -> Tensor:
        """Mask frequency bands and time spans, as SpecAugment does, in [rows, frames, mels + 1]."""
        rows, frames, width = features.shape
        amount = self._recipe.masking
        moments = _stripes(rows, frames, round(frames / 100 * amount), 8)
        spans = -(-frames // 150)  # the bands change every 1.5 s
        bands = _stripes(rows * spans, width - 1, round(2 * amount), width // 6)
        bands = torch.nn.functional.pad(bands, (0, 1)).view(rows, spans, width)
        hidden = moments[..., None] | bands.repeat_interleave(150, 1)[:, :frames]
        return features.masked_fill(hidden.to(features.device), 0)


def _amplitude(decibels: float) -> float:
    return float(10 ** (decibels / 20))


def _stripes(rows: int, length: int, count: int, widest: int) -> Tensor:
    """Return a [rows, length] mask with `count` random stripes in each row."""
    starts = torch.randint(length, (rows, count, 1))
    offsets = torch.arange(length) - starts
    return ((offsets >= 0) & (offsets < torch.randint(widest + 1, starts.shape))).any(1)


def _noise(length: int, rng: np.random.Generator) -> Samples:
    """Return noise of unit power, from white to brown, with a few resonances."""
    spectrum = np.fft.rfft(rng.standard_normal(length))
    place = np.linspace(0, 1, len(spectrum))
    bumps = np.interp(place, np.linspace(0, 1, 12), rng.normal(0, rng.uniform(0, 0.8), 12))
    noise = np.fft.irfft(spectrum * (place + 0.01) ** -rng.uniform(0, 1) * np.exp(bumps), length)
    return np.asarray(noise / noise.std(), np.float32)


def _reverberated(wave: Samples, rate: int, rng: np.random.Generator) -> Samples:
    """Convolve the wave with a random room response that dies away in 0.1 to 0.6 s."""
    length = int(rate * rng.uniform(0.1, 0.6))
    response = rng.standard_normal(length) * np.logspace(0, -3, length)
    response *= _amplitude(rng.uniform(-20, -3)) / np.linalg.norm(response)
    response[0] = 1
    size = 1 << (len(wave) + length).bit_length()
    spectrum = np.fft.rfft(wave, size) * np.fft.rfft(response.astype(np.float32), size)
    return np.asarray(np.fft.irfft(spectrum)[: len(wave)], np.float32)
