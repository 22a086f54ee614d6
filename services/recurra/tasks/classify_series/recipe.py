"""The settings of a classifier of series. `docs/forecasting.md` explains each."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from recurra.recipes.pooling import PoolingRecipe
from recurra.series.tables import SeriesRecipe


class Fitted(BaseModel):
    """The preprocessing fitted to the training set: the columns, their scaling, and the classes."""

    columns: list[str]
    mean: list[float]
    scale: list[float]
    classes: list[str]


class SeriesClassifyRecipe(SeriesRecipe, PoolingRecipe):
    """The settings of a one-way classifier whose inputs are rows of measurements."""

    input_columns: str = ""
    fitted: Fitted | None = None

    embedding: int = Field(32, ge=1, le=4096)
    hidden: int = Field(64, ge=1, le=4096)
    bidirectional: bool = False
    epochs: int = Field(12, ge=1)
    learning_rate: float = Field(0.01, gt=0)
    adversarial: float = Field(0.0, ge=0)
    dropout: float = Field(0.1, ge=0, lt=1)

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.bidirectional:
            raise ValueError("a classifier of series is one-way")
        return self
