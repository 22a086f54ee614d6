"""Tensors in protobuf, for inputs and results alike."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

from recurra.core.errors import BadInput
from recurra.kinds.columns import make_all
from recurra.kinds.tensors import Layout, Spec, Tensors, check_size, size_of
from recurra.v1 import inference_pb2 as pb

# By position, because the server passes plain tuples of a batch's columns as well as `Tensors`.
_layout_of, _data_of = itemgetter(0), itemgetter(1)


def checked(tensors: Tensors) -> Tensors:
    """Return a client's tensors, or raise if they are too large or do not match their layout."""
    check_size(len(tensors.data))
    if (size := size_of(tensors.layout)) != len(tensors.data):
        raise BadInput(f"the tensors' shapes need {size:,} bytes, and {len(tensors.data):,} came")
    return tensors


def write_tensors(tensors: Tensors, message: pb.Tensors) -> None:
    """Write one chunk of tensors."""
    write_layout(tensors.layout, message)
    message.data = tensors.data


def read_tensors(message: pb.Tensors) -> Tensors:
    """Read one chunk of tensors, without validating it."""
    return Tensors(_read_layout(message.specs), message.data)


def runs_of_one_layout(
    many: Iterable[tuple[Layout, bytes]],
) -> Iterator[tuple[Layout, list[bytes]]]:
    """Group neighbours that have the same layout, and yield that with the data of each."""
    return ((layout, list(map(_data_of, run))) for layout, run in groupby(many, _layout_of))


def write_tensor_columns(many: Iterable[tuple[Layout, bytes]], message: pb.TensorColumns) -> None:
    """Write many chunks or answers, with each distinct layout once."""
    indices: dict[Layout, int] = {}
    for layout, parts in runs_of_one_layout(many):  # hashing each would cost more than the rest
        message.data.extend(parts)
        message.layout.extend([indices.setdefault(layout, len(indices))] * len(parts))
    for layout in indices:
        write_layout(layout, message.layouts.add())


def read_tensor_columns(message: pb.TensorColumns) -> list[Tensors]:
    """Read many chunks or answers. Those of one layout share one `Layout` object."""
    indices = message.layout[:]
    if len(indices) != len(message.data) or max(indices, default=-1) >= len(message.layouts):
        raise BadInput("each entry of the tensors' `data` needs a `layout` that is in `layouts`")
    layouts = {index: _read_layout(message.layouts[index].specs) for index in set(indices)}
    return make_all(Tensors, zip(map(layouts.__getitem__, indices), message.data[:], strict=True))


def write_layout(layout: Layout, message: pb.Tensors | pb.Layout) -> None:
    """Write a layout as a message's `specs`, which has the same field number in both types."""
    message.MergeFromString(_serialised(layout))


@lru_cache(64)
def _serialised(layout: Layout) -> bytes:
    """Serialise a layout once, since `Predict` and `Step` write it for every input."""
    specs = [pb.TensorSpec(name=name, dtype=dtype, shape=shape) for name, dtype, shape in layout]
    return pb.Layout(specs=specs).SerializeToString()


def _read_layout(field: Iterable[pb.TensorSpec]) -> Layout:
    return tuple([Spec(spec.name, spec.dtype, tuple(spec.shape)) for spec in field])
