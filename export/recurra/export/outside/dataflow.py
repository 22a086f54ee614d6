"""Dataflow analysis of an ONNX graph: which values are computed from which, or only rearranged."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import onnx

from recurra.runtime.optimize.editable import graphs

_RESHAPES = {"Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze"}
# For each operator that only moves data, the inputs that hold that data.
_MOVED = dict.fromkeys(
    _RESHAPES | {"Cast", "CastLike", "Expand", "Gather", "Slice", "Split", "Transpose"}, slice(1)
) | {"Concat": slice(None), "If": slice(1, None), "Where": slice(1, None)}


class Node(NamedTuple):
    """An operator, with names that are unique across the branches of every `If`."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    proto: onnx.NodeProto
    in_branch: bool


_NO_NODE = Node("", [], [], onnx.NodeProto(), in_branch=False)


def closure(starts: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    """Return the starts, and every value that `neighbours` leads to from them."""
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


class Dataflow:
    """A graph with its `If` branches inlined. A value that no `input` reaches is a constant."""

    def __init__(self, graph: onnx.GraphProto, inputs: Collection[str]) -> None:
        self.nodes = list(_inlined(graph, {}, ""))
        self._producers = {name: node for node in self.nodes for name in node.outputs if name}
        users = defaultdict[str, list[str]](list)
        for node in self.nodes:
            if node.operator not in ("Shape", "Size"):
                for name in node.inputs[:1] if node.operator == "CastLike" else node.inputs:
                    users[name] += filter(None, node.outputs)
        self._reached = {name: closure([name], users.__getitem__) for name in inputs}

    def producer(self, value: str) -> Node:
        """Return the node that computes `value`. An input or a weight has one with no operator."""
        return self._producers.get(value, _NO_NODE)

    def sources(self, value: str) -> set[str]:
        """Return the inputs whose data, and not just whose shape, `value` is computed from."""
        return {name for name, reached in self._reached.items() if value in reached}

    def moved_from(self, value: str) -> list[str]:
        """Return the values that one operator rearranges into `value`, if that is all it does."""
        node = self.producer(value)
        return node.inputs[_MOVED.get(node.operator, slice(0))]

    def origins(self, value: str) -> set[str]:
        """Return the inputs, weights and computed values that `value` is a rearrangement of."""
        return {one for one in closure([value], self.moved_from) if not self.moved_from(one)}

    def made_by(self, value: str, operators: Collection[str]) -> list[Node]:
        """Return the nodes of these operators whose result `value` is a rearrangement of."""
        nodes = map(self.producer, sorted(self.origins(value)))
        return [node for node in nodes if node.operator in operators]

    def operands(self, values: Iterable[str], stop_at: Collection[str]) -> set[str]:
        """Return `values` and the data they are computed from, back to results of `stop_at`."""

        def inputs(value: str) -> list[str]:
            node = self.producer(value)
            return [] if node.operator in stop_at else list(filter(self.sources, node.inputs))

        return closure(values, inputs)

    def before_reshapes(self, value: str) -> str:
        """Return the first value that has the same elements as `value`, in the same order."""
        while (node := self.producer(value)).operator in _RESHAPES:
            value = node.inputs[0]
        return value


def names_read(graph: onnx.GraphProto) -> set[str]:
    """Return every name that a node of `graph`, or of a graph inside it, takes as an input."""
    return {name for inner in graphs(graph) for node in inner.node for name in node.input if name}


def _inlined(graph: onnx.GraphProto, outer: dict[str, str], scope: str) -> Iterator[Node]:
    """Yield the graph's nodes. An `If` becomes its branches' nodes and a choice for each output."""
    names = _scoped_names(graph, outer, scope)
    for number, node in enumerate(graph.node):
        inner = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        inputs = [names.get(name, name) for name in node.input]
        outputs = [names.get(name, name) for name in node.output]
        if node.op_type != "If":
            inputs += [names.get(name, name) for body in inner for name in names_read(body)]
            yield Node(node.op_type, inputs, outputs, node, bool(scope))
            continue
        results = []
        for side, branch in enumerate(inner):
            branch_scope = f"{scope}if {number}.{side}/"
            yield from _inlined(branch, names, branch_scope)
            own = _scoped_names(branch, names, branch_scope)
            results.append([own.get(value.name, value.name) for value in branch.output])
        for output, *choices in zip(outputs, *results, strict=True):
            yield Node("If", [*inputs, *choices], [output], node, bool(scope))


def _scoped_names(graph: onnx.GraphProto, outer: dict[str, str], scope: str) -> dict[str, str]:
    own = [name for node in graph.node for name in node.output if name]
    return outer | {name: scope + name for name in [*own, *(w.name for w in graph.initializer)]}
