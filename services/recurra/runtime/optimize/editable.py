"""A graph in the form that passes edit: a list of nodes, with its constants as arrays."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recurra.runtime.builder import CONTRIB_DOMAIN, INT8_PRODUCT, Builder
from recurra.runtime.device import Device
from recurra.runtime.session import Array, Graph

BATCH = -1
Shape = tuple[int, ...]
"""A value's dimensions. A negative one grows with the batch: `k * BATCH` is k for each stream."""

PROBED_BATCHES = 2, 3
_MAX_INLINE_ELEMENTS = 1024  # a larger constant is fed to a probe, which saves copying it


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph and all of its subgraphs."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the bodies of a control-flow node."""
    if node.op_type in ("If", "Loop", "Scan", "SequenceMap"):
        yield from (one.g for one in node.attribute if one.HasField("g"))


def reads(node: onnx.NodeProto) -> list[str]:
    """List the values that a node reads, with all that its subgraphs name."""
    names = [name for name in node.input if name]
    for body in subgraphs(node):
        names += [name for inner in body.node for name in reads(inner)]
        names += [value.name for value in body.output]
    return names


class Tensor(NamedTuple):
    """The element type and shape of a value."""

    dtype: np.dtype[Any]
    shape: Shape


Rule = Callable[["EditableGraph", onnx.NodeProto], str | Sequence[str] | None]
"""Adds nodes that compute a node's outputs and returns their names, or returns None to keep it."""


class EditableGraph(Builder):
    """A model's main graph, which `rewrite` edits in place."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(iter(()), int8=False)
        self.load(model)

    def load(self, model: onnx.ModelProto) -> None:
        """Replace the whole graph with that of `model`, which is never changed."""
        self._model, graph = model, model.graph
        self.opset = max(one.version for one in model.opset_import if one.domain in ("", "ai.onnx"))
        self.metadata = {one.key: one.value for one in model.metadata_props}
        self.arrays = {one.name: numpy_helper.to_array(one) for one in graph.initializer}
        self.inputs = [value for value in graph.input if value.name not in self.arrays]
        self.outputs = [value.name for value in graph.output]
        self.nodes = []
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.arrays[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            else:
                self.nodes.append(copied(node))
        taken = {name for g in graphs(graph) for node in g.node for name in node.output}
        taken.update(one.name for g in graphs(graph) for one in g.initializer)
        taken.update(one.name for g in graphs(graph) for one in g.input)
        self.names = (name for number in count() if (name := f"pass_{number}") not in taken)
        self._tensors: dict[str, Tensor | None] = {}
        self.tidy()

    def to_model(self) -> onnx.ModelProto:
        """Return the graph as a model."""
        model = self._assemble(self.nodes, self.inputs, self._model.graph.output, self.arrays)
        helper.set_model_props(model, self.metadata)
        return model

    def constant(self, value: Any) -> str:
        self.arrays[name := next(self.names)] = np.asarray(value, order="C")
        return name

    def reshape(self, value: str, shape: Shape) -> str:
        """Add a Reshape to a shape in which one dimension grows with the batch."""
        return self.op("Reshape", value, self.constant([max(size, -1) for size in shape]))

    def producer(self, value: str, *operators: str) -> onnx.NodeProto | None:
        """Return the node that makes `value`, if it is one of `operators` or none are given."""
        node = self._producers.get(value)
        return node if node is not None and node.op_type in (operators or [node.op_type]) else None

    def only_reader(self, value: str, *operators: str) -> onnx.NodeProto | None:
        """Return the node that reads `value`, if nothing else does and it is one of `operators`."""
        readers = self.readers[value]
        if len(readers) != 1 or value in self.outputs:
            return None
        return readers[0] if readers[0].op_type in (operators or [readers[0].op_type]) else None

    def tensor(self, value: str) -> Tensor | None:
        """Return a value's type and shape, or None unless the batch size alone decides them."""
        if value in self.arrays:
            return Tensor(self.arrays[value].dtype, self.arrays[value].shape)
        if value not in self._tensors:
            self.probe(())
        return self._tensors.get(value)

    def shape(self, value: str) -> Shape:
        """Return a value's shape, or an empty one if it is unknown."""
        return tensor.shape if (tensor := self.tensor(value)) else ()

    def rewrite(self, rule: Rule, *operators: str) -> bool:
        """Offer each node of `operators` to `rule`, in order, and return whether it took any.

        The rule sees the graph as it was before this call. What it leaves unused is dropped.
        """
        changed, self.nodes = False, []
        for node in self._settled:
            made = rule(self, node) if node.op_type in operators else None
            if made is None:
                self.nodes.append(node)
                continue
            changed = True
            for new, old in zip([made] if isinstance(made, str) else made, node.output):  # noqa: B905
                if old:
                    self.rename(new, old)
        self.tidy()
        return changed

    def tidy(self) -> None:
        """Drop Identity nodes and whatever no output needs, and index what is left."""
        pinned = {name for node in self.nodes if any(subgraphs(node)) for name in reads(node)}
        pinned.update(self.outputs)
        aliases, kept = dict[str, str](), []
        for node in self.nodes:
            if not aliases.keys().isdisjoint(node.input):
                node.input[:] = [aliases.get(name, name) for name in node.input]
            if node.op_type == "Identity" and node.output[0] not in pinned:
                aliases[node.output[0]] = node.input[0]
            else:
                kept.append(node)
        for old, new in aliases.items():
            if old in self._tensors:
                self._tensors.setdefault(new, self._tensors[old])
        self.nodes = needed(kept, self.outputs)
        self._settled = list(self.nodes)
        self._producers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in reads(node):
                self.readers[name].append(node)
        used = {*self.readers, *self.outputs}
        self.arrays = {name: array for name, array in self.arrays.items() if name in used}

    def static_values(self) -> set[str]:
        """Name the computed values that depend only on constants and on the batch size."""
        return self._analyse()[0]

    def probe(self, values: Sequence[str]) -> list[dict[str, Array]]:
        """Run the graph on zeros at `PROBED_BATCHES`, to learn every shape and the given values.

        Returns nothing if the graph does not run so.
        """
        known = self._analyse()[1]
        sized = sorted(known & self._producers.keys())
        self._tensors = dict.fromkeys([*self._producers, *(value.name for value in self.inputs)])
        nodes = list(self._settled)
        for name in sized:
            nodes.append(helper.make_node("Shape", [name], [f"{name}/shape"]))
        try:
            feeds = [self._zeros(batch) for batch in PROBED_BATCHES]
            wanted = [*values, *(f"{name}/shape" for name in sized)]
            runs = list(self.run(wanted, feeds, nodes))
        except Exception:  # such as a batch of 1 that is frozen in a Reshape
            return []
        types = self._element_types()
        shapes = {name: [run[f"{name}/shape"].tolist() for run in runs] for name in sized}
        shapes |= {name: [feed[name].shape for feed in feeds] for name in known & feeds[0].keys()}
        for name, seen in shapes.items():
            if (shape := symbolic(*seen)) is not None:
                self._tensors[name] = Tensor(types.get(name, np.dtype(np.void)), shape)
        return runs

    def run(
        self,
        values: Sequence[str],
        feeds: Iterable[Mapping[str, Array]],
        nodes: Sequence[onnx.NodeProto] | None = None,
    ) -> Iterator[dict[str, Array]]:
        """Compute any of the graph's values for each feed, with no optimisation."""
        nodes = needed(self._settled if nodes is None else nodes, values)
        model, fed = self._without_weights(nodes, values)
        graph = Graph(model, Device(), optimized=False)
        for feed in feeds:
            yield dict(zip(values, graph.run(values, {**feed, **fed}), strict=True))

    def _without_weights(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
    ) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """Return a model of `nodes` whose large constants are inputs, and those constants."""
        fed = {name: a for name, a in self.arrays.items() if a.size > _MAX_INLINE_ELEMENTS}
        inputs = [value_info(name, array.dtype, array.shape) for name, array in fed.items()]
        small = {name: array for name, array in self.arrays.items() if name not in fed}
        untyped = [onnx.ValueInfoProto(name=name) for name in outputs]
        return self._assemble(nodes, [*self.inputs, *inputs], untyped, small), fed

    def _element_types(self) -> dict[str, np.dtype[Any]]:
        """Infer the element types. Those that follow an unknown operator are left out."""
        model = self._without_weights(self._settled, ())[0]
        for node in model.graph.node:
            if node.op_type in _CONTRIBUTED:
                model.graph.value_info.append(value_info(node.output[0], np.float32))
        graph = onnx.shape_inference.infer_shapes(model).graph
        kinds = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
        return {name: helper.tensor_dtype_to_np_dtype(kind) for name, kind in kinds.items() if kind}

    def _assemble(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Iterable[onnx.ValueInfoProto],
        outputs: Iterable[onnx.ValueInfoProto],
        arrays: Mapping[str, Array],
    ) -> onnx.ModelProto:
        old = self._model
        model = onnx.ModelProto(ir_version=max(old.ir_version, 4), opset_import=old.opset_import)
        if all(one.domain != CONTRIB_DOMAIN for one in old.opset_import):
            model.opset_import.append(helper.make_opsetid(CONTRIB_DOMAIN, 1))
        model.functions.extend(old.functions)
        graph = model.graph
        graph.name = old.graph.name
        graph.node.extend(nodes)
        graph.input.extend(inputs)
        graph.output.extend(outputs)
        graph.sparse_initializer.extend(old.graph.sparse_initializer)
        for name, array in arrays.items():
            graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def _zeros(self, batch: int) -> dict[str, Array]:
        """Make an input of zeros. An axis that is free but not the batch gets a length of 1."""
        feed = {}
        for value in self.inputs:
            kind = value.type.tensor_type
            sizes = [dim.dim_value or (1 if at else batch) for at, dim in enumerate(kind.shape.dim)]
            feed[value.name] = np.zeros(sizes, helper.tensor_dtype_to_np_dtype(kind.elem_type))
        return feed

    def _analyse(self) -> tuple[set[str], set[str]]:
        """Name the computed values that the batch size decides, and those whose shapes it does."""
        static, sized = set(self.arrays), set(self.arrays)
        for value in self.inputs:
            kind = value.type.tensor_type
            if kind.HasField("shape") and all(dim.dim_value for dim in kind.shape.dim[1:]):
                sized.add(value.name)
        for node in self._settled:
            operator, given = node.op_type, node.input
            foreign = node.domain not in ("", "ai.onnx") and operator not in _CONTRIBUTED
            if foreign or operator.startswith(_OPAQUE) or not sized.issuperset(filter(None, given)):
                continue
            if static.issuperset(filter(None, given[_SIZING_INPUTS.get(operator, len(given)) :])):
                sized.update(filter(None, node.output))
                if operator in ("Shape", "Size") or static.issuperset(filter(None, given)):
                    static.update(filter(None, node.output))
        return static - self.arrays.keys(), sized


_CONTRIBUTED = INT8_PRODUCT, "FusedMatMul"  # the operators that passes add, which give float32
# The prefixes of operators whose outputs are random, are not tensors, or may have any shape.
_OPAQUE = (
    *("If", "Loop", "Scan", "Sequence", "SplitToSequence", "Optional", "String"),
    *("Random", "Bernoulli", "Multinomial", "Dropout", "NonMaxSuppression", "ImageDecoder"),
)
# For an operator whose outputs' shapes depend on some inputs' values, the first such input.
_SIZING_INPUTS = {
    **dict.fromkeys(["ConstantOfShape", "NonZero", "Range", "Unique"], 0),
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"], 0),
    **dict.fromkeys(["AffineGrid", "CenterCropPad", "Col2Im", "Compress", "DFT", "Expand"], 1),
    **dict.fromkeys(["MaxUnpool", "OneHot", "Pad", "Reshape", "Resize", "STFT", "Slice"], 1),
    **dict.fromkeys(["Split", "Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"], 1),
    **{f"Reduce{kind}": 1 for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min")},
    **{f"Reduce{kind}": 1 for kind in ("Prod", "Sum", "SumSquare")},
}


def symbolic(first: Sequence[int], second: Sequence[int]) -> Shape | None:
    """Return the shape that has these dimensions at `PROBED_BATCHES`, if there is one."""
    small, large = PROBED_BATCHES
    pairs = list(zip(first, second, strict=False))
    if len(first) != len(second) or any(a != b and a * large != b * small for a, b in pairs):
        return None
    return tuple(a if a == b else a // small * BATCH for a, b in pairs)


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Return the nodes that `outputs` depend on, in order."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(reads(node))
            kept.append(node)
    return kept[::-1]


def copied(node: onnx.NodeProto) -> onnx.NodeProto:
    """Return a copy of a node."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    return copy


def value_info(name: str, dtype: Any, shape: Sequence[int] | None = None) -> onnx.ValueInfoProto:
    """Declare a graph's input or output."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)
