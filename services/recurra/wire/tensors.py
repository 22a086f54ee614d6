"""Between tensors and protobuf messages, in both directions."""

from collections.abc import Iterable, Sequence
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

from recurra.core.errors import BadInput
from recurra.kinds.chunks import check_size
from recurra.kinds.columns import make_all
from recurra.kinds.tensors import Layout, Spec, Tensors, size_of
from recurra.v1 import inference_pb2 as pb

_layout_of, _data_of = itemgetter(0), itemgetter(1)


def checked(tensors: Tensors) -> Tensors:
    """For those from a client."""
    check_size(len(tensors.data))
    if (size := size_of(tensors.layout)) != len(tensors.data):
        raise BadInput(f"the tensors' shapes need {size:,} bytes, and {len(tensors.data):,} came")
    return tensors


def write_tensors(tensors: Tensors, message: pb.Tensors) -> None:
    _write_layout(tensors.layout, message.specs)
    message.data = tensors.data


def read_tensors(message: pb.Tensors) -> Tensors:
    return Tensors(_read_layout(message.specs), message.data)


def write_answers(answers: Iterable[Tensors], field: Any) -> None:
    """Neighbours of one layout share a message."""
    for layout, alike in groupby(answers, _layout_of):
        parts = list(map(_data_of, alike))
        _write_layout(layout, field.add(data=b"".join(parts), count=len(parts)).specs)


def read_answers(field: Iterable[pb.Tensors]) -> list[Tensors]:
    answers = []
    for message in field:
        (layout, data), size = read_tensors(message), len(message.data) // message.count
        parts = [data[n * size : (n + 1) * size] for n in range(message.count)]
        answers += make_all(Tensors, zip(repeat(layout), parts))
    return answers


def write_tensor_columns(many: Sequence[tuple[Layout, bytes]], message: pb.TensorColumns) -> None:
    places: dict[Layout, int] = {}
    for layout, alike in groupby(many, _layout_of):  # hashing each would cost more than the rest
        message.data.extend(parts := list(map(_data_of, alike)))
        message.layout.extend([places.setdefault(layout, len(places))] * len(parts))
    for layout in places:
        _write_layout(layout, message.layouts.add().specs)


def read_tensor_columns(message: pb.TensorColumns) -> list[Tensors]:
    places = message.layout[:]
    if len(places) != len(message.data) or max(places, default=-1) >= len(message.layouts):
        raise BadInput("each entry of the tensors' `data` needs a `layout` that is in `layouts`")
    layouts = {place: _read_layout(message.layouts[place].specs) for place in set(places)}
    return make_all(Tensors, zip(map(layouts.__getitem__, places), message.data[:], strict=True))


def _write_layout(layout: Layout, field: Any) -> None:
    for name, dtype, shape in layout:
        field.add(name=name, dtype=dtype, shape=shape)


def _read_layout(field: Iterable[pb.TensorSpec]) -> Layout:
    return tuple([Spec(spec.name, spec.dtype, tuple(spec.shape)) for spec in field])
