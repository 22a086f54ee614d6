"""An imported recogniser's encoder, which reads overlapping windows of Kaldi's features."""

import numpy as np

from recurra.audio import fbank
from recurra.audio.codec import STEP_HOPS
from recurra.audio.framing import Framing, Segment
from recurra.audio.imported import ImportedModel
from recurra.engine.runners.window import WindowRunner
from recurra.runtime.arena import START_ROW, Arena
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.tasks.transcribe.acoustic import AcousticModel, AcousticOutput
from recurra.tasks.transcribe.recipe import TranscribeRecipe

# A step's work grows with the encoder, but only while a batch still holds 32 windows of 8 steps.
# In a smaller one, reading the weights would take most of the time.
_WEIGHTS_A_WORK, _MAX_STEP_WORK = 200_000, 112


class WindowedModel(AcousticModel):
    """Holds features until they fill a window, and keeps the encoder's state in the arena."""

    def __init__(self, loader: Loader, recipe: TranscribeRecipe, model: ImportedModel) -> None:
        super().__init__(fbank.fbank_graph(recipe.mels), recipe.mels, model.flush_steps)
        self._model, self._mels = model, recipe.mels
        self._runner = WindowRunner(loader.graph("encoder", passes=model.passes["encoder"]))
        self.state_size = self._runner.state_size
        work = min(model.encoder_weights // _WEIGHTS_A_WORK, _MAX_STEP_WORK)
        self.step_work = max(self.step_work, work)

    def held_steps(self, steps: int) -> int:
        return steps - self.ready_steps(steps)

    def ready_steps(self, steps: int) -> int:
        return self._model.windows_in(steps) * self._model.shift_steps

    def backlog_steps(self, steps: int, new_steps: int, flushed: bool) -> int:
        if flushed:
            return self.held_steps(steps)
        return max(0, self.ready_steps(steps + 1 + new_steps) - self.ready_steps(steps) - new_steps)

    def _frames(self, framing: Framing, segments: list[Segment]) -> Array:
        frames, at = super()._frames(framing, segments), 0
        for segment in segments:
            if not segment.first_step:
                fbank.mirror_start(frames[at:])
            at += STEP_HOPS * segment.steps
        return frames

    def run(
        self, arena: Arena, rows: list[int], held: list[bytes], segments: list[Segment], x: Array
    ) -> AcousticOutput:
        model, frame_bytes = self._model, self.step_bytes // STEP_HOPS
        size, shift = model.window_frames * frame_bytes, model.shift_frames * frame_bytes
        skipped, new, at = fbank.UNUSED_FRAMES * frame_bytes, x.tobytes(), 0
        windows: list[bytes] = []
        first_steps, counts = [], []
        running, sources, lengths = [], [], []  # of the segments that complete a window
        for segment in segments:
            before = model.windows_in(segment.first_step)
            count = model.windows_in(segment.first_step + segment.steps) - before
            start, at = at, at + segment.steps * self.step_bytes
            data = held[segment.stream] + new[start:at]
            held[segment.stream] = b"" if segment.flushed else data[count * shift :]
            first_steps.append(before * model.shift_steps)
            counts.append(count * model.shift_steps)
            if count:
                windows += [data[n : n + size] for n in range(skipped, count * shift, shift)]
                running.append(segment)
                sources.append(rows[segment.stream] if before else START_ROW)
                lengths.append(count)
        if not windows:
            return AcousticOutput(np.zeros((0, 1), np.float32), first_steps, counts)
        x = np.frombuffer(b"".join(windows), np.float32).reshape(len(windows), -1, self._mels)
        y, state = self._runner.run(arena, sources, x, lengths)
        unflushed = [at for at, one in enumerate(running) if not one.flushed]
        kept = state if len(unflushed) == len(running) else state[unflushed]
        kept_rows = [rows[running[at].stream] for at in unflushed]
        return AcousticOutput(y.reshape(-1, y.shape[-1]), first_steps, counts, kept_rows, kept)
