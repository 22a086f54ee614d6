"""Named arrays as plain bytes, so that the client needs no NumPy."""

import math
import struct
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from recurra.core.errors import BadInput
from recurra.kinds.base import InputKind, ResultKind

# Each type's code in `struct`. All are little-endian.
CODES = {
    "bool": "?",
    **dict(zip(("int8", "int16", "int32", "int64"), "bhiq", strict=True)),
    **dict(zip(("uint8", "uint16", "uint32", "uint64"), "BHIQ", strict=True)),
    **dict(zip(("float16", "float32", "float64"), "efd", strict=True)),
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_DTYPES |= {
    "l": _DTYPES["iq"[struct.calcsize("l") // 8]],
    "L": _DTYPES["IQ"[struct.calcsize("L") // 8]],
}
_MAX_TENSORS, _MAX_RANK = 256, 16


class Spec(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]  # with no batch axis

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * struct.calcsize(f"<{CODES[self.dtype]}")


Layout = tuple[Spec, ...]


class Tensors(NamedTuple):
    """One chunk of a stream of tensors, or the answer to one."""

    layout: Layout
    data: bytes  # each tensor's values in row-major order, end to end

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "Tensors":
        """From NumPy arrays, or anything else that has the buffer protocol."""
        try:
            views = [memoryview(array) for array in arrays.values()]
            layout = _layout(*arrays, *[(view.format, view.shape) for view in views])
        except (TypeError, KeyError, ValueError):
            raise BadInput("tensors are a dict of names and NumPy arrays of numbers") from None
        return tuple.__new__(cls, (layout, b"".join(map(memoryview.tobytes, views))))

    @classmethod
    def from_lists(cls, values: Mapping[str, Any], dtypes: Mapping[str, str]) -> "Tensors":
        """From nested lists, as JSON has them."""
        layout, parts = [], []
        for name, value in values.items():
            if name not in dtypes:
                raise BadInput(
                    f"there is no input {name!r:.60}; the inputs are: {', '.join(dtypes)}"
                )
            shape, flat = [], [value]
            while flat and isinstance(flat[0], list):
                shape.append(len(flat[0]))
                if not all(isinstance(one, list) and len(one) == shape[-1] for one in flat):
                    raise BadInput(f"the lists of {name} are not all equally long")
                flat = list(chain.from_iterable(flat))
            try:
                parts.append(struct.pack(f"<{len(flat)}{CODES[dtypes[name]]}", *flat))
            except (struct.error, OverflowError) as error:
                raise BadInput(f"{name} holds {dtypes[name]}: {error}") from None
            layout.append(Spec(name, dtypes[name], tuple(shape)))
        return cls(tuple(layout), b"".join(parts))

    def parts(self) -> Iterator[tuple[Spec, bytes]]:
        at = 0
        for spec in self.layout:
            yield spec, self.data[at : (at := at + spec.size)]

    def arrays(self) -> dict[str, Any]:
        """As read-only NumPy arrays."""
        numpy = __import__("numpy")  # the base install does without
        return {
            s.name: numpy.frombuffer(data, s.dtype).reshape(s.shape) for s, data in self.parts()
        }

    def lists(self) -> dict[str, Any]:
        return {spec.name: _nested(spec, data) for spec, data in self.parts()}


NO_TENSORS = Tensors((), b"")


@lru_cache(256)
def _layout(*names_then_forms: Any) -> Layout:
    count = len(names_then_forms) // 2
    pairs = zip(names_then_forms[:count], names_then_forms[count:], strict=True)
    return tuple(
        Spec(name + "", _DTYPES[code.lstrip("<=@")], shape) for name, (code, shape) in pairs
    )


def size_of(layout: Layout) -> int:
    """The bytes of an untrusted layout's data."""
    if len(layout) > _MAX_TENSORS or any(len(spec.shape) > _MAX_RANK for spec in layout):
        raise BadInput(f"a chunk may have {_MAX_TENSORS} tensors of {_MAX_RANK} axes")
    for spec in layout:
        if spec.dtype not in CODES:
            raise BadInput(
                f"{spec.name:.60} has the type {spec.dtype!r:.20}; use {', '.join(CODES)}"
            )
    return sum([spec.size for spec in layout])


def _nested(spec: Spec, data: bytes) -> Any:
    values: list[Any] = list(struct.unpack(f"<{math.prod(spec.shape)}{CODES[spec.dtype]}", data))
    for axis in reversed(range(len(spec.shape))):
        size, count = spec.shape[axis], math.prod(spec.shape[:axis])
        values = [values[n * size : (n + 1) * size] for n in range(count)]
    return values[0]


TENSORS = InputKind("tensors")


TENSOR_RESULTS = ResultKind("tensors", Tensors)
