"""Augmentation by splicing: new utterances, made of words cut from the clips.

A small corpus is soon memorised, and each word is then recognised by its neighbours more than by
its sound. Word boundaries are learned along the way: whenever the network spells a clip correctly,
the times of its CTC spikes are recorded.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from recurra.audio.resample import Samples, resample
from recurra.tasks.transcribe.clips import ClipAudio

_TRIES = 12
# A word is cut at the quietest hop between these, counted back from its first spike.
_EARLIEST, _LATEST = 22, 2
_SHORTEST_HOPS = 8


def peak(samples: Samples) -> float:
    """Return the largest absolute sample, with a floor so that it can be divided by."""
    return max(float(np.abs(samples).max(initial=0)), 1e-3)


class Splicer:
    """Finds word boundaries in the training clips, and joins their words in new orders."""

    def __init__(self, audio: ClipAudio, words: Sequence[list[str]], hop: int) -> None:
        self._audio, self._words, self._hop = audio, words, hop
        self._firsts = np.cumsum([0, *map(len, words)])
        self._sources = [clip for clip, some in enumerate(words) if len(some) > 1]
        self.size = int(self._firsts[-1])
        """The length of `starts`: the caller's table of the hop at which each word of each clip
        begins. Until a clip has been aligned, its words all have 0."""

    def align(self, starts: Tensor, clip: int, spikes: NDArray[np.int64]) -> None:
        """Write a clip's word boundaries into `starts`, from each word's first spike, in hops."""
        samples = self._audio[clip]
        hops = samples[: len(samples) // self._hop * self._hop].reshape(-1, self._hop)
        if len(hops) <= _SHORTEST_HOPS * len(spikes):
            return
        power = np.log(np.square(np.diff(hops)).sum(1) + 1e-9)
        loudness, cuts = np.convolve(np.pad(power, 1, "edge"), [1, 1, 1], "valid"), [0]
        for spike in spikes[1:].tolist():
            first = max(cuts[-1] + _SHORTEST_HOPS, spike - _EARLIEST)
            if first >= len(hops) - _SHORTEST_HOPS // 2:
                return
            cuts.append(first + int(loudness[first : max(first + 1, spike - _LATEST)].argmin()))
        starts[self._firsts[clip] : self._firsts[clip + 1]] = starts.new_tensor(cuts)

    def splice(
        self, starts: Tensor, replaced: int, speed_hop: int, room: int, rng: np.random.Generator
    ) -> tuple[Samples, list[str]] | None:
        """Return a new utterance of at most `room` samples with its words, or None on failure.

        It stands in for the clip `replaced`, from which about a quarter of its pieces are drawn.
        """
        if len(self._words[replaced]) < 2:
            return None
        pieces, words, misses = [], list[str](), 0
        while misses < _TRIES and room > 25 * self._hop:
            clip = (
                replaced if rng.random() < 0.25 else self._sources[rng.integers(len(self._sources))]
            )
            cuts = starts[self._firsts[clip] : self._firsts[clip + 1]].tolist()
            first = int(rng.integers(len(cuts)))
            last = first + int(rng.integers(1, 3))
            if not cuts[-1]:
                misses += 1
                continue
            samples = self._audio[clip]
            end = cuts[last] * self._hop if cuts[last:] else None
            part = samples[cuts[first] * self._hop : end]
            part = resample(part / np.float32(peak(samples)), speed_hop, self._hop)
            if len(part) > room:
                misses += _TRIES // 3
                continue
            pieces.append(part)
            words += self._words[clip][first:last]
            room -= len(part)
        return (np.concatenate(pieces), words) if len(words) > 1 else None
