"""The settings of an imported recogniser, which `recurra import` writes and serving reads."""

from pydantic import BaseModel, ConfigDict, Field

from recurra.audio.codec import STEP_HOPS
from recurra.audio.fbank import UNUSED_FRAMES

FILE = "imported.json"
TAIL_STEPS = 12
"""At a flush, silence is added until the encoder has output this many steps past the audio's end,
since a streaming model emits its last word late."""


class ImportedModel(BaseModel):
    """The content of `imported.json`.

    The encoder reads a *window* of frames, outputs a step for each `STEP_HOPS` frames of its shift,
    and moves on by that shift.
    """

    model_config = ConfigDict(frozen=True)

    model_type: str  # as the encoder's metadata gives it
    window_frames: int = Field(ge=STEP_HOPS)
    shift_frames: int = Field(ge=STEP_HOPS, multiple_of=STEP_HOPS)
    context_size: int = Field(ge=0)  # the tokens that a transducer's decoder reads; 0 for CTC
    symbols: list[str]  # by token id
    blank: int = Field(ge=0)
    encoder_weights: int = Field(ge=0)  # their number, from which its work is estimated
    passes: dict[str, list[str]] = {}  # the graph passes that were verified, by graph

    @property
    def shift_steps(self) -> int:
        """The steps that the encoder outputs for one window."""
        return self.shift_frames // STEP_HOPS

    @property
    def window_steps(self) -> int:
        """The steps of audio that the first window needs."""
        return -(-(UNUSED_FRAMES + self.window_frames) // STEP_HOPS)

    @property
    def flush_steps(self) -> int:
        """The steps of silence that a flush adds, beside the one that ends the last frames."""
        return TAIL_STEPS + self.window_steps - 2

    def windows_in(self, steps: int) -> int:
        """Return how many whole windows lie in a stream's first `steps`."""
        return max(0, (steps - self.window_steps) // self.shift_steps + 1)
