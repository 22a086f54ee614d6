"""The settings that every task's recipe has, and loading one from a name, a file and overrides."""

from collections.abc import Mapping, Sequence
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from recurra.core.errors import BadInput
from recurra.io.downloads import file_name
from recurra.io.files import UTF_8, read_lines

# Cells whose outputs lie in [-1, 1], which fixed-scale int8 relies on.
BoundedCell = Literal["lstm", "gru", "gru_before", "residual", "rnn", "logistic"]
Cell = Literal[BoundedCell, "relu", "delay"]


class Recipe(BaseModel):
    """The settings of the training loop and of publishing. `docs/training.md` explains each."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    epochs: int = Field(20, ge=1)
    seed: int = Field(1, ge=0, lt=2**32)
    optimizer: Literal["adamw", "muon"] = "muon"
    learning_rate: float = Field(5e-3, gt=0)
    warmup_fraction: float = Field(0.05, ge=0, lt=1)
    weight_decay: float = Field(0.05, ge=0)
    clip_norm: float = Field(1.0, gt=0)
    clip_value: float = Field(0.0, ge=0)
    l1_penalty: float = Field(0.0, ge=0)
    l2_penalty: float = Field(0.0, ge=0)
    patience: int = Field(10, ge=1)
    keep_best: bool = True
    dev_fraction: float = Field(0.1, gt=0, lt=1)
    mixed_precision: bool = True
    half_weights: bool = False
    keep_weights: bool = True
    int8: bool = True
    int8_max_loss: float = Field(0.1, ge=0)
    credit: str = ""
    license: str = ""
    encoding: str = UTF_8

    @property
    def files(self) -> dict[str, str]:
        """The files that the recipe names, by key. Fine-tuning does not read them."""
        return {}

    def resolved(self) -> Self:
        """Return the recipe with the values that its `files` decide, such as embedding width."""
        return self

    def stored(self) -> dict[str, Any]:
        """Return the values to store with a model.

        The encoding and folder names are left out, since they describe only one run's files.
        """
        values = self.model_dump(exclude={"credit", "license", "encoding"})
        return values | {key: file_name(source) for key, source in self.files.items()}


R = TypeVar("R", bound=Recipe)


def check_recipe(kind: type[R], values: Mapping[str, Any], overrides: Sequence[str] = ()) -> R:
    """Apply `KEY=VALUE` overrides and validate the recipe. Raises `BadInput` for a bad key or
    value."""
    values = dict(values)
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise BadInput(f"--set takes KEY=VALUE, not {override!r}")
        values[key.strip()] = value
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
    if not first["loc"]:
        raise BadInput(f"recipe: {first['msg'].removeprefix('Value error, ')}")
    key = str(first["loc"][0])
    if key not in kind.model_fields:
        valid = ", ".join(sorted(kind.model_fields))
        raise BadInput(f"unknown recipe key {key!r}; the keys are: {valid}")
    raise BadInput(f"recipe key {key} is {first['input']!r}: {first['msg']}")


def read_values(task: str, name: str) -> dict[str, Any]:
    """Return the unvalidated values of the shipped recipe `name`, or of the YAML file at `name`."""
    if name not in _shipped(task) and ("://" in name or Path(name).exists()):
        return _parse_yaml("\n".join(line for _, line in read_lines(name)), name)
    return shipped_values(task, name)


def shipped_values(task: str, name: str) -> dict[str, Any]:
    """Return the unvalidated values of one of a task's shipped recipes."""
    shipped = _shipped(task)
    if name not in shipped:
        names = ", ".join(sorted(shipped))
        raise BadInput(f"unknown recipe {name!r:.110}; give a YAML file or one of: {names}")
    return _parse_yaml(shipped[name].read_text("utf-8"), name)


def _shipped(task: str) -> dict[str, Traversable]:
    """Return a task's shipped recipe files, by name."""
    folder = resources.files(f"recurra.tasks.{task}") / "recipes"
    return {file.name.removesuffix(".yaml"): file for file in folder.iterdir()}


def _parse_yaml(text: str, name: str) -> dict[str, Any]:
    try:
        # Every value stays a string, for the recipe's own types to read.
        values = yaml.load(text, yaml.BaseLoader) or {}
    except yaml.YAMLError as error:
        raise BadInput(f"{name} is not YAML: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise BadInput(f"{name} should be YAML with one `key: value` a line")
    return values
