"""The base classes of the kinds of input that models take and of result that they give.

A kind holds all that differs between sorts of data, so that the engine, the client and the front
ends need no list of them. Each is one instance in a module of this package, which registers itself
when it is created. `recurra.wire` holds the kinds' protobuf forms.
"""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from recurra import kinds
from recurra.core.errors import BadInput
from recurra.core.recording import Allowance
from recurra.kinds.objects import JsonObject, json_line, rounded

BYTES_PER_COST = 32
"""How many bytes of audio, images or tensors cost as much credit as one character of text."""
BYTES_PER_SIZE = 8
"""How many such bytes count as one character of text towards the size of a request."""
REQUEST_SIZE = 262_144
"""The most that a client puts in one request. It keeps a request below the limit on a message,
at 4 bytes a character or `BYTES_PER_SIZE` bytes a unit."""

Item = TypeVar("Item", bound=tuple[Any, ...])
_Kind = TypeVar("_Kind")

_INPUT_KINDS: dict[str, "InputKind"] = {}
_RESULT_KINDS: dict[str, "ResultKind[Any]"] = {}
RESULT_KIND_OF: dict[type, "ResultKind[Any]"] = {}
"""The result kind of each type of item."""


def bytes_cost(size: int) -> int:
    """Return the cost of a chunk of `size` bytes."""
    return -(-size // BYTES_PER_COST) or 1


class InputKind:
    """A sort of input: its cost, and how it is validated, split and read.

    A *chunk* is a piece of a stream's input. A *whole input* is what `Predict` takes. *Cost* is the
    protocol's measure of chunks, which bounds queues and is the unit of credit. The defaults here
    suit chunks of bytes.
    """

    chunk_types: tuple[type, ...] = (bytes,)
    """The types of chunk that a model of this kind accepts."""

    def __init__(self, name: str, description: str) -> None:
        self.name = name
        self.description = description  # completes "the model takes ..."
        _INPUT_KINDS[name] = self

    def cost(self, chunk: Any) -> int:
        """Return the cost of a valid chunk, which is at least 1."""
        return bytes_cost(len(chunk))

    def checked_cost(self, chunk: Any) -> int:
        """Validate a chunk from a caller, and return its cost."""
        return self.cost(chunk)

    def split(self, chunk: Any, max_cost: int) -> Sequence[Any]:
        """Split a chunk into pieces of at most `max_cost`, which together cost what it did."""
        size = max_cost * BYTES_PER_COST
        return [chunk[start : start + size] for start in range(0, len(chunk), size)]

    def after(self, chunk: Any, spent: int) -> Any:
        """Return what is left of a chunk past its first pieces, which cost `spent`."""
        return chunk[spent * BYTES_PER_COST :]

    def request_size(self, data: Any) -> int:
        """Validate a whole input, and return how much of `REQUEST_SIZE` it takes up."""
        return self.checked_cost(data)

    def prepare(self, data: Any, allowance: Allowance) -> Any:
        """Turn a whole input into what the engine is fed: a chunk, or a `Recording` to decode."""
        return data

    def from_body(self, body: bytes, dtypes: Mapping[str, str]) -> Any:
        """Read a whole input from an HTTP request's body. `dtypes` are the model's tensors'."""
        raise BadInput(f"a request's body cannot hold {self.description}")


class Progress(NamedTuple):
    """How far a client's finals have come, in terms that hold at any precision."""

    text_end: int = 0  # the `end` of its last token
    audio_end_s: float = 0.0  # the `end_s` of its last utterance
    passages_done: int = 0  # how many passages that are `done` have come since its checkpoint
    unfinished_text: str = ""  # of the passages since the last that was `done`


class Overlap:
    """The output that a resumed stream will make again, and that its client already has.

    A replica with another precision or processor may decide a close call the other way. It may then
    split the replayed input into other tokens or utterances, or write a sentence of another length,
    so a count of results can point at the wrong place. A client's `Progress` gives the place in
    terms that every replica agrees on. The count serves the other kinds of result, and clients that
    send no more.
    """

    def __init__(self, size: int, progress: Progress | None) -> None:
        self.size = size  # still to drop, in the units of `ResultKind.output_size`
        self.progress = progress
        self.passed = False
        """Whether all further output is new to the client."""

    def trim(self, finals: list[Any]) -> list[Any]:
        """Return the part of the stream's next `finals` that its client lacks."""
        return RESULT_KIND_OF[type(finals[0])].trim(finals, self) if finals else finals


class ResultKind(Generic[Item]):
    """A sort of result: how it is counted for resuming, and its JSON and plain text.

    A result is a list of *items*, which are named tuples of one type. The defaults suit items that
    every replica makes alike and that are printed as JSON, so a simple kind needs no subclass.
    """

    streams_in_parts = False
    """Whether one result comes as several items, which may be cut elsewhere on another run."""
    previews_partials = False
    """Whether a terminal shows the text of a partial result while it waits for the final one."""

    def __init__(self, name: str, item_type: type[Item]) -> None:
        self.name, self.item_type = name, item_type
        _RESULT_KINDS[name] = RESULT_KIND_OF[item_type] = self

    def output_size(self, finals: Sequence[Item]) -> int:
        """Count finals in the unit of `Resume.delivered`. Override it if `streams_in_parts`."""
        return len(finals)

    def without_first(self, finals: list[Item], size: int) -> list[Item]:
        """Return what follows the first `size` units of `finals`."""
        return finals[size:]

    def progress_after(self, progress: Progress, finals: Sequence[Item]) -> Progress:
        """Return a client's progress once it has `finals` too.

        Unless the kind `streams_in_parts`, a client calls this only to resume, with its last final.
        """
        return progress

    def trim(self, finals: list[Item], overlap: Overlap) -> list[Item]:
        """Drop the finals that lie in `overlap`, and shrink it by as much."""
        size = overlap.size
        overlap.size -= self.output_size(finals)
        overlap.passed = overlap.size <= 0
        return self.without_first(finals, size)

    def text(self, items: Sequence[Item]) -> str:
        """Return the text that the model wrote or heard, if results of this kind hold any."""
        return ""

    def score(self, items: Sequence[Item]) -> float:
        """Return one score for a whole result, if results of this kind have one."""
        return 0.0

    def as_object(self, items: Sequence[Item], labels: Sequence[str]) -> JsonObject:
        """Return a result as a JSON object. `labels` are the model's."""
        return {self.name: list(map(rounded, items))}

    def stream_objects(
        self, items: Sequence[Item], labels: Sequence[str], final: bool
    ) -> list[JsonObject]:
        """Return an update's finals or partial results as JSON objects: by default, one an item."""
        return [self.as_object([item], labels) for item in items]

    def as_text(self, items: Sequence[Item]) -> str:
        """Return a whole result as plain text."""
        return json_line(self.as_object(items, ()))

    def as_lines(self, finals: Sequence[Item]) -> str:
        """Return a stream's next finals as plain text, with a line break after each result."""
        return "".join([self.as_text([item]) + "\n" for item in finals])

    def as_running_text(self, finals: Sequence[Item], started: bool) -> str | None:
        """Return a stream's next finals as text that continues what is printed, which is nothing
        unless `started`. None if results of this kind are only ever printed as lines."""
        return None

    def warnings(self, items: Sequence[Item]) -> Iterator[tuple[int, str]]:
        """Yield what plain text has no room to say, each with its character offset in the input."""
        return iter(())


def input_kind(name: str) -> InputKind:
    """Find an input kind by its name."""
    return _find(_INPUT_KINDS, name)


def result_kind(name: str) -> ResultKind[Any]:
    """Find a result kind by its name."""
    return _find(_RESULT_KINDS, name)


def _find(registered: Mapping[str, _Kind], name: str) -> _Kind:
    if name not in registered:
        for module in pkgutil.iter_modules(kinds.__path__):
            importlib.import_module(f"{kinds.__name__}.{module.name}")
    if name not in registered:
        raise BadInput(f"this release of Recurra knows no data of the kind {name!r:.60}")
    return registered[name]
