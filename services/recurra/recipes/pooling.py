"""The settings that the classifiers of text and of time series share."""

from typing import Literal

from pydantic import Field

from recurra.recipes.base import Cell, Recipe

# The headers that mark a table's column of classes, unless `label_column` names it.
LABEL_NAMES = "label", "class", "category", "sentiment", "intent", "topic", "target", "labels"


class PoolingRecipe(Recipe):
    """The settings of a classifier that pools a recurrent network's outputs over time."""

    label_column: str = ""

    cell: Cell = "lstm"
    taps: int = Field(3, ge=2, le=64)
    layers: int = Field(1, ge=1, le=16)
    hidden: int = Field(128, ge=1, le=4096)
    bidirectional: bool = True
    pooling: Literal["last", "mean", "max"] = "max"
    window_words: int = Field(512, ge=2, le=1024)

    epochs: int = Field(12, ge=1)
    learning_rate: float = Field(0.01, gt=0)
    batch_tokens: int = Field(1000, ge=1)
    dropout: float = Field(0.2, ge=0, lt=1)
    adversarial: float = Field(0.3, ge=0)
    label_smoothing: float = Field(0.05, ge=0, lt=1)
    int8_max_loss: float = Field(0.3, ge=0)
