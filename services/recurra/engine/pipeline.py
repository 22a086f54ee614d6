"""What the engine asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from recurra.core.chunks import Chunk
from recurra.core.decoding import Decoding
from recurra.core.errors import BadInput
from recurra.core.results import Columns
from recurra.runtime.arena import Arena, State


class Advance(NamedTuple):
    """What a batch of input would do. None of it has happened until the engine applies it."""

    final: Columns
    carries: list[Any]  # one for each stream
    rows: Sequence[int] = ()  # the arena rows that `state` replaces
    state: State | None = None
    # Under search, whether each stream has more to say. Such a stream gets turns with no input.
    working: Sequence[bool] = ()


class Pipeline(ABC):
    """Turns the chunks of many streams into results.

    A stream's whole state is its arena row and its *carry*: what the codec holds back, as an
    immutable value that JSON can hold. So a failed batch leaves no trace, and a stream can be
    saved between any two batches. A pipeline may cache work by row, but must do without it.
    """

    state_size: int = 0  # the width of an arena row
    start: Any = None  # what `begin` gives, unless it is overridden
    labels: Sequence[str] = ()
    guesses: bool = False  # whether `guess` has anything to say

    def begin(self, finals_only: bool, decoding: Decoding) -> Any:
        """A new stream's carry."""
        if any(decoding):
            raise BadInput(
                "this model does not search, so it takes no beam, alternatives or length"
            )
        return self.start

    def release(self, row: int) -> None:  # noqa: B027
        """A stream has ended. Stop any work for it."""

    @abstractmethod
    def advance(
        self, arena: Arena, rows: list[int], carries: list[Any], inputs: list[list[Chunk]]
    ) -> Advance:
        """Take each stream's chunks. The result must not depend on how its input was chunked."""

    def guess(self, carries: list[Any]) -> Columns:
        """Provisional results for what each stream holds back."""
        raise NotImplementedError

    @abstractmethod
    def parse_carry(self, data: bytes) -> Any:
        """A carry from untrusted JSON. Raises `ValueError` unless a stream could have had it."""
