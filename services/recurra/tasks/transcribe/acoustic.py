"""The acoustic model at serving time: from segments of audio to posteriors for each step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recurra.audio.codec import STEP_HOPS
from recurra.audio.framing import Framing, Segment
from recurra.engine.runners.step import StepRunner
from recurra.engine.runners.whole import WholeRunner
from recurra.runtime.arena import START_ROW, Arena, State
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array, Graph
from recurra.tasks.transcribe.recipe import TranscribeRecipe

# A bidirectional network runs on windows of this many steps, with context on each side.
_WINDOW_STEPS, _CONTEXT_STEPS = 250, 40
_FRAMES_AT_ONCE = 512  # which keeps the spectra in the CPU's cache


class AcousticOutput(NamedTuple):
    """An acoustic model's output for a batch of segments, and the state to commit."""

    # [sum(counts), width], segment after segment: each unit's probability, or an imported encoder's
    # output.
    values: Array
    first_steps: list[int]  # the number of the first step that is output for each segment
    counts: list[int]  # how many steps are output for each
    rows: Sequence[int] = ()  # the arena rows that `state` replaces
    state: State | None = None


class AcousticModel(ABC):
    """Extracts features, and runs a network on them for a batch of streams.

    Between batches a stream may keep an arena row, *held* features in its codec state, or both.
    """

    state_size = 0  # the width of an arena row
    # A step's work is what it costs in 16-bit mono at 8 kHz, however few bytes have brought it.
    step_work = 20

    def __init__(self, features: Graph, frame_features: int, flush_steps: int) -> None:
        self._features, self._width = features, STEP_HOPS * frame_features
        self.flush_steps = flush_steps  # of silence, which bring out the last of the output
        self.step_bytes = 4 * self._width  # of one step's features

    def features(self, by_framing: Mapping[Framing, list[Segment]]) -> Array:
        """Return the features of the segments, in order, as [steps, width]."""
        parts = []
        for framing, segments in by_framing.items():
            if segments:
                frames = self._frames(framing, segments)
                for at in range(0, len(frames), _FRAMES_AT_ONCE):
                    feed = {"frames": frames[at : at + _FRAMES_AT_ONCE]}
                    parts += self._features.run(["features"], feed)
        return (np.concatenate(parts) if parts[1:] else parts[0]).reshape(-1, self._width)

    def _frames(self, framing: Framing, segments: list[Segment]) -> Array:
        _, spans, steps, first_steps, *_ = zip(*segments, strict=True)
        return framing.frames(spans, steps, first_steps)

    @abstractmethod
    def run(
        self, arena: Arena, rows: list[int], held: list[bytes], segments: list[Segment], x: Array
    ) -> AcousticOutput:
        """Run the network on the segments' features `x`.

        `rows` and `held` are indexed by `Segment.stream`, and `held` is updated in place.
        """

    def held_steps(self, steps: int) -> int:
        """Return how many steps of features a stream holds, `steps` after its last flush."""
        return 0

    def ready_steps(self, steps: int) -> int:
        """Return how many of a stream's first `steps` can be output without a flush."""
        return steps

    def backlog_steps(self, steps: int, new_steps: int, flushed: bool) -> int:
        """Estimate how many held steps the network will run on, if about `new_steps` more come."""
        runs = flushed or self.ready_steps(steps + 1 + new_steps) > self.ready_steps(steps)
        return self.held_steps(steps) if runs else 0


class StreamingModel(AcousticModel):
    """A unidirectional network, run a step at a time with its recurrent state in the arena."""

    def __init__(self, loader: Loader, recipe: TranscribeRecipe) -> None:
        super().__init__(loader.graph("features", one_step=True), recipe.mels + 1, recipe.lookahead)
        self._runner = StepRunner(loader.graph("step", one_step=True), ["probabilities"])
        self.state_size = self._runner.state_size

    def run(
        self, arena: Arena, rows: list[int], held: list[bytes], segments: list[Segment], x: Array
    ) -> AcousticOutput:
        counts, first_steps = [one.steps for one in segments], [one.first_step for one in segments]
        state = arena.gather([rows[s.stream] if s.first_step else START_ROW for s in segments])
        (probabilities,), state = self._runner.run(x, counts, state)
        unflushed = [at for at, one in enumerate(segments) if not one.flushed]
        kept = state if len(unflushed) == len(segments) else state[unflushed]
        kept_rows = [rows[segments[at].stream] for at in unflushed]
        return AcousticOutput(probabilities, first_steps, counts, kept_rows, kept)


class BidirectionalModel(AcousticModel):
    """A bidirectional network, run on overlapping windows of held features.

    Windows lie at fixed steps, so the output does not depend on how the audio was chunked.
    """

    def __init__(self, loader: Loader, recipe: TranscribeRecipe) -> None:
        super().__init__(loader.graph("features", one_step=True), recipe.mels + 1, recipe.lookahead)
        self._runner = WholeRunner(loader.graph("whole", one_step=False), ["probabilities"])

    def held_steps(self, steps: int) -> int:
        return steps - max(0, self.ready_steps(steps) - _CONTEXT_STEPS)

    def ready_steps(self, steps: int) -> int:
        return max(0, steps - _CONTEXT_STEPS) // _WINDOW_STEPS * _WINDOW_STEPS

    def run(
        self, arena: Arena, rows: list[int], held: list[bytes], segments: list[Segment], x: Array
    ) -> AcousticOutput:
        windows, first_steps, counts, at, length = [], [], [], 0, 0
        kept: list[int] = []  # the rows of the windows' output that are not just context
        for segment in segments:
            data = held[segment.stream] + x[at : at + segment.steps].tobytes()
            at, end = at + segment.steps, segment.first_step + segment.steps
            features = np.frombuffer(data, np.float32).reshape(-1, self._width)
            base = end - len(features)  # the step of features[0]
            first = self.ready_steps(segment.first_step)
            last = end if segment.flushed else self.ready_steps(end)
            for start in range(first, last, _WINDOW_STEPS):
                left, right = max(0, start - _CONTEXT_STEPS), start + _WINDOW_STEPS + _CONTEXT_STEPS
                windows.append(features[left - base : right - base])
                own = length + start - left
                kept += range(own, own + min(_WINDOW_STEPS, last - start))
                length += len(windows[-1])
            first_steps.append(first)
            counts.append(last - first)
            needed = 0 if segment.flushed else self.held_steps(end) * self.step_bytes
            held[segment.stream] = data[len(data) - needed :]
        if not windows:
            return AcousticOutput(np.zeros((0, 1), np.float32), first_steps, counts)
        (probabilities,) = self._runner.run(np.concatenate(windows), list(map(len, windows)))
        return AcousticOutput(probabilities[kept], first_steps, counts)
