"""The description of a stored or loaded model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Usage:
    """What a front end needs to present a model of any task."""

    summary: str = ""  # what the model does, in a sentence
    limits: tuple[str, ...] = ()  # what it cannot do or take, a sentence each
    example: str = ""  # text, JSON, or CSV if it has `columns`; empty for audio and images
    columns: tuple[str, ...] = ()  # for a model of time series, the values of a row, in order
    targets: tuple[str, ...] = ()  # the first columns, which a forecaster predicts
    coverage: float = 0.0  # the probability that a forecast's interval is meant to have


@dataclass(frozen=True)
class ModelInfo:
    """Describes one version of a model: its task, dev scores, recipe and kinds of data."""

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
    input_kind: str = ""  # text, prompt, document, audio, image or tensors
    result_kind: str = ""  # tokens, passages, utterances, verdicts or tensors
    tensor_inputs: Mapping[str, str] = field(default_factory=dict)  # each one's dtype, by name
    metric: str = ""  # the key of `scores` that the model is judged by
    description: str = ""  # what its author says of it
    usage: Usage = Usage()

    @property
    def reference(self) -> str:
        """NAME@VERSION, which names exactly this version."""
        return f"{self.name}@{self.version}"
