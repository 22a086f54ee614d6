"""The language model's settings. `docs/generation.md` explains each."""

from typing import ClassVar, Literal

from pydantic import Field

from recurra.core.limits import MAX_OUTPUT_TOKENS
from recurra.recipes.base import BoundedCell
from recurra.recipes.text import TextRecipe


class GenerateRecipe(TextRecipe):
    """The recipe of the `generate` task."""

    default_embedding: ClassVar[int] = 256

    units: Literal["words", "subwords", "characters"] = "subwords"
    pieces: int = Field(2000, ge=300, le=200_000)
    max_words: int = Field(20_000, ge=3, le=200_000)
    min_count: int = Field(2, ge=1)

    cell: BoundedCell = "lstm"
    layers: int = Field(2, ge=1, le=16)
    hidden: int = Field(256, ge=2, le=4096)
    tied_embeddings: bool = True

    bptt: int = Field(32, ge=1, le=4096)
    batch_tokens: int = Field(2048, ge=1)
    dropout: float = Field(0.2, ge=0, lt=1)
    token_dropout: float = Field(0.03, ge=0, lt=1)
    weight_decay: float = Field(0.1, ge=0)
    dev_fraction: float = Field(0.05, gt=0, lt=1)

    max_tokens: int = Field(100, ge=1, le=MAX_OUTPUT_TOKENS)
    int8_max_loss: float = Field(0.01, ge=0)
