"""The recursive network's settings. `docs/trees.md` explains each."""

from typing import ClassVar, Literal

from pydantic import Field

from recurra.recipes.text import WordRecipe


class TreeRecipe(WordRecipe):
    """The settings of a recursive network over trees of words."""

    default_embedding: ClassVar[int] = 128

    cell: Literal["lstm", "plain"] = "lstm"
    hidden: int = Field(64, ge=1, le=1024)
    root_weight: float = Field(3.0, gt=0)

    epochs: int = Field(8, ge=1)
    learning_rate: float = Field(0.01, gt=0)
    batch_nodes: int = Field(2000, ge=1)
    dropout: float = Field(0.3, ge=0, lt=1)
    rare_count: float = Field(1.0, ge=0)
    int8: bool = False
