"""The graph network's settings. `docs/graphs.md` explains each."""

from typing import Literal

from pydantic import BaseModel, Field

from recurra.recipes.base import Recipe

Predicts = Literal["class", "value", "nodes"]


class Feature(BaseModel):
    """An attribute of nodes or edges: one of some categories, or else numbers."""

    key: str
    required: bool  # since every one in training had it
    categories: list[str] = []
    mean: list[float] = []
    scale: list[float] = []


class Fitted(BaseModel):
    """What the training graphs decide, beside the weights."""

    nodes: list[Feature]
    edges: list[Feature]
    directed: list[bool]  # the kinds of graph that it has met
    usual_nodes: float
    classes: list[str] = []
    value: Feature | None = None


class GraphRecipe(Recipe):
    predicts: Literal["auto", Predicts] = "auto"
    target: str = ""
    ignore: str = ""
    fitted: Fitted | None = None

    hidden: int = Field(32, ge=1, le=256)
    rounds: int = Field(3, ge=0, le=32)

    epochs: int = Field(40, ge=1)
    patience: int = Field(40, ge=1)
    batch_nodes: int = Field(1200, ge=1)
    learning_rate: float = Field(0.01, gt=0)
    dropout: float = Field(0.0, ge=0, lt=1)
    optimizer: Literal["adamw", "muon"] = "adamw"
    mixed_precision: bool = False
    int8: bool = False
