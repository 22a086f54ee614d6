"""Tensors, as input and as results: named arrays, packed as bytes with their layout."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_TENSORS_BYTES
from recurra.kinds.base import BYTES_PER_SIZE, InputKind, ResultKind, bytes_cost
from recurra.kinds.objects import JsonObject, json_line

DTYPES = {
    name: np.dtype(name)
    for name in (
        "bool",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *(f"float{bits}" for bits in (16, 32, 64)),
    )
}
"""The types that a tensor may have, by name."""
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MAX_TENSORS, _MAX_RANK = 256, 16
_CHUNK_COST = 16  # each chunk of tensors is a run of the model, however small


class Spec(NamedTuple):
    """The name, type and shape of one stream's tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # with no batch axis

    @property
    def size(self) -> int:
        """The size of its values in bytes."""
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


Layout = tuple[Spec, ...]


class Tensors(NamedTuple):
    """One chunk of a stream of tensors, or the answer to one."""

    layout: Layout
    data: bytes  # each tensor's values, little-endian and in row-major order, end to end

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "Tensors":
        """Pack NumPy arrays, or anything else that has the buffer protocol."""
        try:
            values = [
                array if type(array) is np.ndarray else np.asarray(memoryview(array))
                for array in arrays.values()
            ]
            layout = _layout(tuple(arrays), *[(array.dtype, array.shape) for array in values])
        except (TypeError, KeyError, ValueError):
            raise BadInput("tensors are a dict of names and NumPy arrays of numbers") from None
        return cls(layout, b"".join(map(np.ndarray.tobytes, values)))

    @classmethod
    def from_lists(cls, values: Mapping[str, Any], dtypes: Mapping[str, str]) -> "Tensors":
        """Pack nested lists, as JSON has them. `dtypes` has the type of each allowed name."""
        for name in values:
            if name not in dtypes:
                raise BadInput(
                    f"there is no input {name!r:.60}; the inputs are: {', '.join(dtypes)}"
                )
        return cls.of({name: to_array(name, value, dtypes[name]) for name, value in values.items()})

    def parts(self) -> Iterator[tuple[Spec, bytes]]:
        """Yield each tensor's description and bytes."""
        at = 0
        for spec in self.layout:
            yield spec, self.data[at : (at := at + spec.size)]

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return the tensors by name, as read-only NumPy arrays."""
        return {s.name: np.frombuffer(data, s.dtype).reshape(s.shape) for s, data in self.parts()}

    def lists(self) -> dict[str, Any]:
        """Return the tensors by name, as nested lists."""
        return {name: array.tolist() for name, array in self.arrays().items()}


NO_TENSORS = Tensors((), b"")


@lru_cache(256)
def _layout(names: tuple[str, ...], *forms: tuple[np.dtype[Any], tuple[int, ...]]) -> Layout:
    """Build a layout. The cache gives a stream's chunks one object, which compares at once."""
    if not all(isinstance(name, str) for name in names):
        raise TypeError
    pairs = zip(names, forms, strict=True)
    return tuple(Spec(name, _DTYPE_NAMES[dtype], shape) for name, (dtype, shape) in pairs)


def to_array(name: str, values: Any, dtype: str) -> NDArray[Any]:
    """Convert nested lists to `dtype`, and refuse any value that it cannot hold."""
    try:
        given = np.array(values)
    except ValueError:
        raise BadInput(f"the lists of {name} are not all equally long") from None
    integral = DTYPES[dtype].kind in "iu"
    if given.size and given.dtype.kind not in ("biu" if integral else "biuf"):
        raise BadInput(f"{name} holds {dtype}: give it {'integers' if integral else 'numbers'}")
    with np.errstate(over="ignore"):
        array = given.astype(dtype)
    if np.any(array != given if integral else np.isinf(array) != np.isinf(given)):
        raise BadInput(f"{name} holds {dtype}: a value is out of its range")
    return array


def check_size(size: int) -> None:
    """Refuse a chunk of tensors of `size` bytes if it is too large, since it cannot be split."""
    if size > MAX_TENSORS_BYTES:
        raise TooLarge(f"a chunk of tensors has {size:,} bytes; the limit is {MAX_TENSORS_BYTES:,}")


def size_of(layout: Layout) -> int:
    """Validate an untrusted layout, and return the size of its data in bytes."""
    if len(layout) > _MAX_TENSORS or any(len(spec.shape) > _MAX_RANK for spec in layout):
        raise BadInput(f"a chunk may have {_MAX_TENSORS} tensors of {_MAX_RANK} axes")
    for spec in layout:
        if spec.dtype not in DTYPES:
            raise BadInput(
                f"{spec.name:.60} has the type {spec.dtype!r:.20}; use {', '.join(DTYPES)}"
            )
    return sum([spec.size for spec in layout])


class _TensorInputKind(InputKind):
    """A chunk is one run's tensors, and is never split."""

    chunk_types = (Tensors,)

    def cost(self, chunk: Tensors) -> int:
        return bytes_cost(len(chunk.data)) + (_CHUNK_COST if chunk.layout else 0)

    def checked_cost(self, chunk: Tensors) -> int:
        check_size(len(chunk.data))
        return self.cost(chunk)

    def split(self, chunk: Tensors, max_cost: int) -> list[Tensors]:
        return [chunk]

    def after(self, chunk: Tensors, spent: int) -> Tensors:
        return chunk

    def request_size(self, data: Tensors) -> int:
        return self.checked_cost(data) + len(data.data) // BYTES_PER_SIZE

    def from_body(self, body: bytes | str, dtypes: Mapping[str, str]) -> Tensors:
        """Parse a JSON object of nested lists. Lists alone are the first input."""
        try:
            values = orjson.loads(body)
        except ValueError as error:
            raise BadInput(f"not JSON: {error}") from None
        values = values if isinstance(values, dict) else {next(iter(dtypes)): values}
        return Tensors.from_lists(values, dtypes)


class _TensorResultKind(ResultKind[Tensors]):
    def as_object(self, items: Sequence[Tensors], labels: Sequence[str]) -> JsonObject:
        """Give each output's values by name, in a list if there are several answers."""
        answers = [
            {name: _json_values(array) for name, array in item.arrays().items()} for item in items
        ]
        if len(answers) > 1:
            return {"values": {name: [one[name] for one in answers] for name in answers[0]}}
        return {"values": answers[0] if answers else {}}

    def as_text(self, items: Sequence[Tensors]) -> str:
        return json_line(self.as_object(items, ())["values"])


def _json_values(array: NDArray[Any]) -> Any:
    """Return nested lists, with null for NaN and infinity, which JSON lacks."""
    finite = np.isfinite(array)
    if finite.all():
        return array.tolist()
    values = array.astype(object)
    values[~finite] = None
    return values.tolist()


TENSORS = _TensorInputKind("tensors", "tensors")
TENSOR_RESULTS = _TensorResultKind("tensors", Tensors)
