"""The translator's settings. `docs/translation.md` explains each."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from recurra.core.limits import MAX_BEAM
from recurra.tasks.recipe import BoundedCell
from recurra.tasks.text_recipe import TextRecipe

SOURCE_FILE, TARGET_FILE = "source.spm", "target.spm"


class TranslateRecipe(TextRecipe):
    usual_embedding: ClassVar[int] = 256

    source_column: str = ""
    target_column: str = ""
    source_pieces: int = Field(4000, ge=300, le=200_000)
    target_pieces: int = Field(4000, ge=300, le=200_000)
    target_characters: bool = False
    max_sentence_pieces: int = Field(128, ge=8, le=512)

    cell: BoundedCell = "lstm"
    target_vectors: str = ""
    hidden: int = Field(256, ge=2, le=4096)
    encoder_layers: int = Field(2, ge=1, le=16)
    decoder_layers: int = Field(2, ge=1, le=16)
    attention: bool = True
    heads: int = Field(4, ge=1)
    tied_embeddings: bool = True

    batch_tokens: int = Field(2000, ge=1)
    dropout: float = Field(0.25, ge=0, lt=1)
    piece_dropout: float = Field(0.05, ge=0, lt=1)
    piece_splitting: float = Field(0.05, ge=0, lt=1)
    label_smoothing: float = Field(0.1, ge=0, lt=1)

    beam: int = Field(5, ge=1, le=MAX_BEAM)
    length_penalty: float = Field(1.0, ge=0, le=4)
    int8_max_loss: float = Field(0.3, ge=0)

    @model_validator(mode="after")
    def _hidden_divides(self) -> Self:
        if self.hidden % 2 or self.hidden % self.heads:
            raise ValueError("hidden must be even, and a multiple of heads")
        return self
