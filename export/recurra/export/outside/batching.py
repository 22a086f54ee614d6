"""Freeing the batch axis of a graph that was exported with a batch of 1.

The graph is run a node at a time, on a few streams alone and on all of them as a batch. Where a
node's batch does not hold what the streams get alone, repairs are tried until one does: other
sizes for a `Reshape` or `Expand`, a constant repeated for each stream, or the batch on another
axis.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, islice, product
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recurra.core.errors import BadInput
from recurra.export.outside.batch_layout import (
    BatchLayout,
    Traced,
    can_place,
    find_layout,
    place_batch,
    scaled_sizes,
)
from recurra.export.outside.dataflow import names_read
from recurra.runtime.builder import Builder
from recurra.runtime.device import Device
from recurra.runtime.session import Array, Graph

_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
# The batch axis of a recurrent node's sequence, lengths and initial state, by input number.
_RECURRENT_AXES = {0: 1, 4: 0, 5: 1, 6: 1}
_MAX_PLACEMENTS = 64
_BATCH_SIZE = "freed:batch_size"


class FrozenBatch(BadInput):
    """The graph cannot be made to take a batch. The message names the node."""


def free_batch(
    model: onnx.ModelProto,
    streams: Sequence[Mapping[str, Array]],
    batch_axes: Mapping[str, int | None],
    *,
    fixed_shapes: bool,
) -> onnx.ModelProto:
    """Return a form of `model` that takes any batch, or raise `FrozenBatch`.

    The caller must still verify the result against the untouched file.

    Args:
        model: a graph that declares no sizes, as `reading.relaxed` returns it.
        streams: the inputs of one run for each of three or so streams, with a batch of 1. They
            should differ in every input, so state should not be all zeros.
        batch_axes: the batch axis of each input that has one, and of any output that needs its
            batch on a given axis.
        fixed_shapes: whether a stream's inputs always have these shapes, which allows more repairs.
    """
    tracer = _Tracer(model, streams, batch_axes, fixed_shapes)
    for node in model.graph.node:
        tracer.add(node)
    for output in model.graph.output:
        tracer.place_output(output.name, batch_axes.get(output.name))
    return tracer.result()


class _Tracer:
    """Builds the batched graph node by node, and keeps the values of every node so far."""

    def __init__(
        self,
        model: onnx.ModelProto,
        streams: Sequence[Mapping[str, Array]],
        batch_axes: Mapping[str, int | None],
        fixed_shapes: bool,
    ) -> None:
        self._model, self._fixed_shapes, self._streams = model, fixed_shapes, len(streams)
        self._names = (f"freed:{number}" for number in count())
        self._built = b = self._builder()
        self._values = {
            tensor.name: self._shared(numpy_helper.to_array(tensor))
            for tensor in model.graph.initializer
        }
        for name in streams[0]:
            alone = [stream[name] for stream in streams]
            if (axis := batch_axes.get(name)) is None:
                self._values[name] = self._shared(alone[0])
                continue
            self._values[name] = Traced(alone, np.concatenate(alone, axis), True, BatchLayout(axis))
            if _BATCH_SIZE not in self._values:
                b.rename(b.op("Gather", b.op("Shape", name), b.constant([axis])), _BATCH_SIZE)
                self._values[_BATCH_SIZE] = self._shared(np.array([len(streams)]))

    def add(self, node: onnx.NodeProto) -> None:
        """Add the node, or else the first repair of it that gives each stream its own result."""
        unchanged = self._builder()
        unchanged.nodes.append(node)
        reads = self._reads(unchanged)
        per_stream = node.op_type not in ("Shape", "Size") and any(
            self._values[name].per_stream
            for name in reads[: 1 if node.op_type == "CastLike" else None]
        )
        outputs = list(filter(None, node.output))
        frozen = FrozenBatch(
            f"its {node.op_type} node {node.name or outputs[0]!r:.200} mixes the streams of a "
            "batch, or takes only one"
        )
        try:
            graph = self._load(unchanged, outputs)
            alone = [
                graph.run(outputs, {name: self._values[name].alone[stream] for name in reads})
                for stream in range(self._streams if per_stream else 1)
            ]
        except Exception as error:
            raise frozen from error
        wanted = {
            name: list(values) * (1 if per_stream else self._streams)
            for name, values in zip(outputs, zip(*alone, strict=True), strict=True)
        }
        if per_stream and node.op_type == "Reshape" and not self._fixed_shapes:
            # A batch that a size of -1 merged into a free axis could not be taken out again.
            shape = wanted[outputs[0]][0].shape
            for nodes in unchanged, *self._resized(node, shape):
                if self._accept(nodes, wanted, per_stream, own_axis=True):
                    return
        if self._accept(unchanged, wanted, per_stream, graph):
            return
        for repair in self._repairs(node, wanted):
            if self._accept(repair, wanted, per_stream):
                return
        raise frozen

    def place_output(self, name: str, axis: int | None) -> None:
        """Give an output's batch an axis to itself: `axis`, if that is given."""
        value = self._values[name]
        axes = [at for at, size in enumerate(value.shape) if size == 1 and axis in (at, None)]
        if value.layout and value.layout.axis in axes:
            return
        axes = [at for at in axes if can_place(value, at, self._fixed_shapes)]
        if not axes:
            raise FrozenBatch(f"its output {name!r:.200} has no batch axis")
        b, before = self._built, next(self._names)
        for node in b.nodes:
            for names in node.input, node.output:
                names[:] = [before if one == name else one for one in names]
        b.rename(place_batch(b, before, value, axes[0], _BATCH_SIZE), name)

    def result(self) -> onnx.ModelProto:
        """Return the graph that has been built."""
        return self._built.replace_graph(self._model)

    def _accept(
        self,
        b: Builder,
        wanted: dict[str, list[Any]],
        per_stream: bool,
        graph: Graph | None = None,
        own_axis: bool = False,
    ) -> bool:
        """Run some nodes on the batch, and keep them if they give each stream what is `wanted`.

        With `own_axis`, the batch must also have an axis to itself.
        """
        results = None
        with suppress(Exception):
            feed = {name: self._values[name].batched for name in self._reads(b)}
            results = (graph or self._load(b, list(wanted))).run(list(wanted), feed)
        if results is None:
            return False
        made = {}
        for (name, alone), batched in zip(wanted.items(), results, strict=True):
            is_tensor = isinstance(batched, np.ndarray) and batched.size > 0
            layout = find_layout(alone, batched) if is_tensor else None
            if per_stream and is_tensor and layout is None:
                return False
            if own_axis and layout and alone[0].shape[layout.axis] != 1:
                return False
            made[name] = Traced(alone, batched, per_stream, layout)
        self._values |= made
        self._built.nodes += onnx.GraphProto(node=b.nodes).node  # copies, which may be renamed
        self._built.constants += b.constants
        return True

    def _repairs(self, node: onnx.NodeProto, wanted: dict[str, list[Any]]) -> Iterator[Builder]:
        """Yield nodes that might stand in for `node`, the cheapest first."""
        if node.op_type in _RESHAPES or node.op_type == "Expand":
            yield from self._resized(node, wanted[node.output[0]][0].shape)
        for placement in islice(self._placements(node), _MAX_PLACEMENTS):
            b, copy = self._builder(), onnx.NodeProto()
            copy.CopyFrom(node)
            for number, axis in placement.items():
                name = node.input[number]
                copy.input[number] = place_batch(b, name, self._values[name], axis, _BATCH_SIZE)
            if b.nodes:
                b.nodes.append(copy)
                yield b

    def _resized(self, node: onnx.NodeProto, shape: tuple[int, ...]) -> Iterator[Builder]:
        """Yield a reshaping node with room for the batch on each axis of its result in turn."""
        value, expands = self._values[node.input[0]], node.op_type == "Expand"
        source = value.layout.axis if value.layout else 0
        axes = sorted(range(len(shape)), key=lambda axis: (shape[axis] != 1, abs(axis - source)))
        for axis in axes:
            b = self._builder()
            if self._fixed_shapes and not expands:
                sizes = b.constant([*shape[:axis], -1, *shape[axis + 1 :]])
            elif node.op_type in ("Reshape", "Expand"):
                sizes = scaled_sizes(b, node.input[1], len(shape), axis, _BATCH_SIZE)
            else:
                return
            b.rename(b.op("Expand" if expands else "Reshape", node.input[0], sizes), node.output[0])
            yield b
        if self._fixed_shapes and not expands and value.layout and shape:
            b = self._builder()
            first = place_batch(b, node.input[0], value, 0, _BATCH_SIZE)
            b.rename(b.op("Reshape", first, b.constant([-1, *shape[1:]])), node.output[0])
            yield b

    def _placements(self, node: onnx.NodeProto) -> Iterator[dict[int, int]]:
        """Yield choices of a batch axis for some of the node's inputs, by input number."""
        values = {number: self._values[name] for number, name in enumerate(node.input) if name}

        def possible(placement: dict[int, int]) -> bool:
            return all(
                0 <= axis < len(values[number].shape)
                and can_place(values[number], axis, self._fixed_shapes)
                for number, axis in placement.items()
            )

        if node.op_type in ("LSTM", "GRU", "RNN"):
            choices = [{n: axis for n, axis in _RECURRENT_AXES.items() if n in values}]
            yield from filter(possible, choices)
            return
        batched = {number: value.layout for number, value in values.items() if value.layout}
        rank = max((len(values[number].shape) for number in batched), default=0)
        ranks = {number: len(value.shape) for number, value in values.items()}
        alike = [number for number in values if ranks[number] == rank]
        present = [layout.axis + rank - ranks[number] for number, layout in batched.items()]
        # One axis for all, counted from the last as broadcasting does; then with constants too.
        for axis in dict.fromkeys([*present, *range(rank)]):
            groups = dict.fromkeys([tuple(batched), tuple(sorted({*batched, *alike}))])
            choices = [{n: axis - rank + ranks[n] for n in group} for group in groups]
            yield from filter(possible, choices)
        every = islice(product(*(range(ranks[number]) for number in batched)), _MAX_PLACEMENTS)
        yield from filter(possible, (dict(zip(batched, axes, strict=True)) for axes in every))

    def _builder(self) -> Builder:
        return Builder(self._names, int8=False)

    def _shared(self, value: Array) -> Traced:
        return Traced([value] * self._streams, value, per_stream=False)

    def _reads(self, b: Builder) -> list[str]:
        """Return the known values that the nodes read, in their subgraphs too."""
        names = [name for node in b.nodes for name in node.input]
        bodies = [one.g for node in b.nodes for one in node.attribute if one.HasField("g")]
        names += [name for body in bodies for name in sorted(names_read(body))]
        return [name for name in dict.fromkeys(names) if name in self._values]

    def _load(self, b: Builder, outputs: list[str]) -> Graph:
        """Load some nodes as a graph of their own, whose inputs may have any shape."""
        inputs = [_value_info(name, self._values[name].batched) for name in self._reads(b)]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(b.nodes, "part", inputs, results, b.constants)
        opsets, version = self._model.opset_import, self._model.ir_version
        return Graph(helper.make_model(graph, opset_imports=opsets, ir_version=version), Device())


def _value_info(name: str, value: Array | list[Array]) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype("float32"))
        return helper.make_tensor_sequence_value_info(name, element, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
