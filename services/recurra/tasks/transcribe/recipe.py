"""The recogniser's settings. `docs/speech.md` explains each."""

from pydantic import Field

from recurra.core.limits import MAX_BEAM
from recurra.recipes.base import BoundedCell, Recipe


class TranscribeRecipe(Recipe):
    """The settings of the data, the network, training with its augmentation, and decoding."""

    audio_column: str = ""
    text_column: str = ""
    max_clip_s: float = Field(30.0, gt=0, le=120)

    sample_rate: int = Field(0, ge=0, le=48_000, multiple_of=8000)
    mels: int = Field(40, ge=16, le=128, multiple_of=2)
    cell: BoundedCell = "lstm"
    layers: int = Field(2, ge=1, le=16)
    hidden: int = Field(240, ge=2, le=4096, multiple_of=2)
    bidirectional: bool = False
    lookahead: int = Field(10, ge=0, le=25)

    epochs: int = Field(80, ge=1)
    patience: int = Field(40, ge=1)
    learning_rate: float = Field(6e-3, gt=0)
    weight_decay: float = Field(0.1, ge=0)
    batch_s: float = Field(120.0, gt=0)
    dropout: float = Field(0.15, ge=0, lt=1)
    word_loss: float = Field(0.5, ge=0)
    splicing: float = Field(0.6, ge=0, lt=1)
    speed_change: float = Field(0.1, ge=0, le=0.3)
    gain_db: float = Field(24.0, ge=0, le=60)
    noise: float = Field(0.3, ge=0, le=1)
    echo: float = Field(0.03, ge=0, le=1)
    tone_db: float = Field(2.0, ge=0, le=20)
    masking: float = Field(0.8, ge=0, le=4)

    beam: int = Field(8, ge=1, le=MAX_BEAM)
    language_weight: float = Field(0.4, ge=0, le=4)
    pause_s: float = Field(0.8, ge=0.2, le=10)
    int8_max_loss: float = Field(0.3, ge=0)
