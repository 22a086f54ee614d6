"""The graph network's settings. `docs/graphs.md` explains each."""

from typing import Literal

from pydantic import BaseModel, Field

from recurra.recipes.base import Recipe

Predicts = Literal["class", "value", "nodes"]


class Feature(BaseModel):
    """How one attribute is encoded: one-hot if it has `categories`, and otherwise standardised."""

    key: str
    required: bool  # whether every node or edge in training had it
    categories: list[str] = []
    mean: list[float] = []
    scale: list[float] = []


class Fitted(BaseModel):
    """The preprocessing fitted to the training graphs."""

    nodes: list[Feature]
    edges: list[Feature]
    directed: list[bool]  # which of undirected and directed occurred in training
    usual_nodes: float  # the mean number of nodes in a graph
    classes: list[str] = []
    value: Feature | None = None  # the scaling of the target, where it is a value


class GraphRecipe(Recipe):
    """The settings of a message-passing network."""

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
