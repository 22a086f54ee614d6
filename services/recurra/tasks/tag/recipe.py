"""The tagger's settings. `docs/tagging.md` explains each."""

from typing import Self

from pydantic import Field, model_validator

from recurra.recipes.base import Cell
from recurra.recipes.text import WordRecipe


class TagRecipe(WordRecipe):
    """The recipe of the `tag` task."""

    word_column: str = ""
    label_column: str = ""
    helper_columns: str = ""

    cell: Cell = "lstm"
    taps: int = Field(3, ge=2, le=64)
    layers: int = Field(2, ge=1, le=16)
    hidden: int = Field(128, ge=1, le=4096)
    bidirectional: bool = True
    lookahead: int = Field(0, ge=0, le=8)
    forget_bias: float = 1.0
    max_sentence_tokens: int = Field(256, ge=2, le=1024)

    segmenter: bool = True
    segmenter_hidden: int = Field(64, ge=1, le=1024)
    segmenter_lookahead: int = Field(4, ge=3, le=16)

    entities: bool = True
    outside_weight: float = Field(0.5, gt=0, le=1)

    batch_tokens: int = Field(1000, ge=1)
    dropout: float = Field(0.2, ge=0, lt=1)
    label_smoothing: float = Field(0.05, ge=0, lt=1)
    helper_loss: float = Field(0.5, ge=0)
    neighbour_loss: float = Field(0.0, ge=0)

    @model_validator(mode="after")
    def _lookahead_is_one_way(self) -> Self:
        if self.bidirectional and self.lookahead:
            raise ValueError("lookahead is for one-way models; add bidirectional=false")
        return self
