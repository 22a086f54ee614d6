"""The base classes of the kinds of input that models take and of result that they give."""

from typing import Any


class InputKind:
    """What a model takes as input."""

    def __init__(self, name: str) -> None:
        self.name = name


class ResultKind:
    """What a model gives as results."""

    def __init__(self, name: str, item_type: Any) -> None:
        self.name, self.item_type = name, item_type
