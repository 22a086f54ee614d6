"""Tensor results in protobuf. `recurra.wire.tensors` has what they share with tensor inputs."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

from recurra.kinds.columns import Columns, make_all
from recurra.kinds.tensors import TENSOR_RESULTS, Tensors
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results.base import ResultCodec, Rows, by_stream
from recurra.wire.tensors import (
    read_tensor_columns,
    read_tensors,
    runs_of_one_layout,
    write_layout,
    write_tensor_columns,
)


class _TensorCodec(ResultCodec):
    def write(self, items: Iterable[Tensors], field: Any) -> None:
        """Put each run of answers that have one layout in one message."""
        for layout, parts in runs_of_one_layout(items):
            write_layout(layout, field.add(data=b"".join(parts), count=len(parts)))

    def read(self, field: Iterable[pb.Tensors]) -> list[Tensors]:
        answers = []
        for message in field:
            (layout, data), size = read_tensors(message), len(message.data) // message.count
            parts = [data[n * size : (n + 1) * size] for n in range(message.count)]
            answers += make_all(Tensors, zip(repeat(layout), parts))
        return answers

    def write_finals(self, final: Columns, response: pb.MultiplexResponse) -> None:
        response.tensors.counts.extend(final.counts)
        write_tensor_columns(zip(*final.fields, strict=True), response.tensors)

    def read_finals(self, response: pb.MultiplexResponse) -> Rows:
        return by_stream(read_tensor_columns(response.tensors), response.tensors.counts)


CODEC = _TensorCodec(TENSOR_RESULTS, {pb.StreamSeriesResponse: "final"})
