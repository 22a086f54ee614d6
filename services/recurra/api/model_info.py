"""The description of a stored or loaded model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelInfo:
    name: str
    version: int = 0
    task: str = ""
    scores: Mapping[str, float] = field(default_factory=dict)
    recipe: Mapping[str, Any] = field(default_factory=dict)
    credit: str = ""
    license: str = ""
    # These three are known once the model is loaded.
    device: str = ""
    precision: str = ""
    labels: Sequence[str] = ()
    problem: str = ""  # why a listed model cannot be served, if it cannot

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.version}"
