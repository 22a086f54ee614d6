"""Finding the places in a graph where one value is the next step of another.

| Form | Past | Next |
| --- | --- | --- |
| `LSTM`, `GRU` or `RNN` node | `initial_h`, `initial_c` | `Y_h`, `Y_c` |
| `Loop` or `Scan` around a cell | a carried value's first | its last |
| Gated update | `c` | `sigmoid(…)·c + …`, or `sigmoid(…)·(c - n) + n` |
| LSTM output | `h` | `sigmoid(U h + …)·tanh(c')`, where `c'` is a gated update |
| Elman cell | `h` | `tanh(U h + …)` |
| Sliding window | `cache` | a slice of `concat(cache, …)` |
| Running sum | `s` | `s + …` or `a·s + …`, where the rest does not depend on `s` |
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import onnx

from recurra.export.outside.dataflow import Dataflow, Node, closure, names_read

_STATE_PARTS = {"LSTM": "hc", "GRU": "h", "RNN": "h"}
_FIRST_STATE_INPUT = 5  # of a recurrent node; its state's outputs follow Y
_GATES = {"Sigmoid", "HardSigmoid"}
_ACTIVATIONS = {"Tanh", "Relu"}
_PRODUCTS = {"Gemm", "MatMul"}
_LAYERS = {*_PRODUCTS, *_STATE_PARTS, "Conv", "Loop", "Scan"}


class Slot(NamedTuple):
    """One tensor of state that a recurrent node or a loop carries from step to step."""

    node: Node
    part: str  # "h" or "c", or the number of a loop's carried value
    input_index: int
    output_index: int
    forward: bool

    @property
    def initial(self) -> str:
        """The value that it starts from, or "" for zeros."""
        inputs = self.node.inputs
        return inputs[self.input_index] if self.input_index < len(inputs) else ""

    @property
    def final(self) -> str:
        """The value that it ends as, or "" if the node does not give it."""
        outputs = self.node.outputs
        return outputs[self.output_index] if self.output_index < len(outputs) else ""


class Step(NamedTuple):
    """Two values of which the second is the first, one time step later."""

    past: str
    next: str


class Recurrences:
    """The recurrences of a graph whose data comes from `inputs`."""

    def __init__(self, graph: onnx.GraphProto, inputs: Collection[str]) -> None:
        self.flow = flow = Dataflow(graph, inputs)
        self.slots = [slot for node in flow.nodes for slot in _slots(node)]
        self._moves = defaultdict[str, list[str]](list)
        for node in flow.nodes:
            for output in filter(None, node.outputs):
                for value in flow.moved_from(output):
                    self._moves[value].append(output)
        self._node_steps = [
            Step(past, slot.final)
            for slot in self.slots
            if slot.forward and slot.initial and slot.final
            for past in self._before_reset(slot.initial)
        ]
        self._cell_steps = [step for node in flow.nodes for step in self._cell(node)]
        self._buffer_steps = [step for node in flow.nodes for step in self._buffer(node)]

    def after_nodes(self, value: str) -> set[str]:
        """Return the later values of `value` as the state of recurrent nodes and loops."""
        return self._later(value, self._node_steps)

    def after_cells(self, value: str) -> set[str]:
        """Return its later values as the state of those, or of cells made of plain nodes."""
        return self._later(value, self._node_steps + self._cell_steps)

    def after_any(self, value: str) -> set[str]:
        """Return its later values as any kind of state, windows and sums included."""
        return self._later(value, self._node_steps + self._cell_steps + self._buffer_steps)

    def sequences(self, value: str) -> set[str]:
        """Return the `Y` of each node whose `initial_h` is `value`. Its last step is `Y_h`."""
        hidden = [slot for slot in self.slots if slot.part == "h"]
        return self._later(value, [Step(slot.initial, slot.node.outputs[0]) for slot in hidden])

    def rivals(self, past: str, result: str) -> set[str]:
        """Return the values that could as well be the past of `result` as `past` is.

        A cell multiplies both its `h` and its input by weights, so only shapes tell them apart.
        """
        flow = self.flow
        direct = flow.operands([result], _LAYERS)
        if past in direct or result in self.after_nodes(past):
            return set()
        products = [node for node in map(flow.producer, direct) if node.operator in _PRODUCTS]
        return flow.operands([one for node in products for one in node.inputs], _LAYERS) - {past}

    def has_unrolled_cell(self) -> bool:
        """Return whether the graph has a cell made of plain nodes, and not a recurrent one."""
        flow = self.flow
        updates = [node for node in flow.nodes if self._adds_candidate(node)]
        gated = [step for node in updates for step in self._gated(node)]
        if any(not flow.sources(step.past) and flow.sources(step.next) for step in gated):
            return True
        # An exporter may fold the constant state away. The later steps still share their weights.
        stepped = closure([step.next for step in self._cell_steps], self._moves.__getitem__)
        products = [node for node in flow.nodes if node.operator in _PRODUCTS]
        weights = [node.inputs[1] for node in products if node.inputs[0] in stepped]
        return len(weights) > len(set(weights))

    def _adds_candidate(self, node: Node) -> bool:
        """Return whether the node is a sum with a cell's `tanh(…)` as a term or a factor."""
        flow, terms = self.flow, node.inputs if node.operator == "Add" else []
        factors = [x for term in terms for mul in flow.made_by(term, {"Mul"}) for x in mul.inputs]
        return any(flow.made_by(one, {"Tanh"}) for one in [*terms, *factors])

    def _later(self, value: str, steps: list[Step]) -> set[str]:
        """Return what one or more `steps` make of `value`, however it is moved between them."""
        following = defaultdict[str, list[str]](list)
        for step in steps:
            following[step.past].append(step.next)
        first = [new for old in closure([value], self._moves.__getitem__) for new in following[old]]
        return closure(first, lambda one: self._moves[one] + following[one])

    def _before_reset(self, initial: str) -> list[str]:
        """Return the initial state, and its factors: a mask may zero it as a sequence starts."""
        products = self.flow.made_by(initial, {"Mul"})
        return [initial, *(factor for node in products for factor in node.inputs)]

    def _cell(self, node: Node) -> Iterator[Step]:
        """Yield the steps that end at this node, if it is part of a cell made of plain nodes."""
        flow, result = self.flow, "".join(node.outputs[:1])
        if node.operator == "Add" and len(flow.sources(result)) > 1:
            yield from self._gated(node)
        elif node.operator in _ACTIVATIONS:
            yield from (Step(past, result) for past in self._weighted(node.inputs[0]))
        elif node.operator == "Mul":
            for gate, cell in node.inputs, node.inputs[::-1]:
                squashed = flow.made_by(cell, _ACTIVATIONS)
                sums = [add for one in squashed for add in flow.made_by(one.inputs[0], {"Add"})]
                if any(step for add in sums for step in self._gated(add)):
                    for sigmoid in flow.made_by(gate, _GATES):
                        yield from (Step(h, result) for h in self._weighted(sigmoid.inputs[0]))

    def _gated(self, node: Node) -> Iterator[Step]:
        """Yield the steps that a sum with a gated term makes. A cell's candidate is not a past."""
        flow = self.flow
        terms = node.inputs if node.operator == "Add" else []
        for product in (one for term in terms for one in flow.made_by(term, {"Mul"})):
            for gate, kept in product.inputs, product.inputs[::-1]:
                complements = [one.inputs[1] for one in flow.made_by(gate, {"Sub"})]
                if any(flow.made_by(one, _GATES) for one in [gate, *complements]):
                    sides = [side for one in flow.made_by(kept, {"Sub"}) for side in one.inputs]
                    for past in sides or [kept]:
                        if not flow.made_by(past, _ACTIVATIONS):
                            yield Step(past, node.outputs[0])

    def _weighted(self, total: str) -> list[str]:
        """Return the values that are multiplied by weights in `total`, if it merges several."""
        flow = self.flow

        def addends(value: str) -> list[str]:
            node = flow.producer(value)
            return node.inputs if node.operator in ("Add", "Sum") else flow.moved_from(value)

        terms = [one for one in closure([total], addends) if not addends(one) and flow.sources(one)]
        products = [node for node in map(flow.producer, terms) if node.operator in _PRODUCTS]
        factors = [one for node in products for one in node.inputs[:2] if flow.sources(one)]
        joined = any(flow.producer(one).operator == "Concat" for one in factors)
        with_addend = any(flow.sources(one) for node in products for one in node.inputs[2:])
        return factors if len(terms) > 1 or joined or with_addend else []

    def _buffer(self, node: Node) -> Iterator[Step]:
        """Yield the steps that end at this node, if it is a sliding window or a running sum."""
        flow = self.flow
        if node.operator == "Slice":
            joined = flow.producer(flow.before_reshapes(node.inputs[0]))
            parts = joined.inputs if joined.operator == "Concat" else []
            if parts and flow.sources(parts[-1]) - flow.sources(parts[0]):
                yield Step(parts[0], node.outputs[0])
        elif node.operator == "Add":
            for term, rest in node.inputs, node.inputs[::-1]:
                if not flow.sources(rest):  # a counter, or a constant offset on any state
                    yield Step(term, node.outputs[0])
                    continue
                factors = [one for mul in flow.made_by(term, {"Mul"}) for one in mul.inputs]
                for past in [term, *factors]:
                    sources = flow.sources(past)
                    if flow.origins(past) <= sources and not sources & flow.sources(rest):
                        yield Step(past, node.outputs[0])


def carried_values(node: onnx.NodeProto) -> list[tuple[int, onnx.ValueInfoProto, str]]:
    """Describe each value that a `Loop` or `Scan` carries from one iteration to the next.

    Each has its index among the node's inputs, the body's input for it, and the body's output's
    name.
    """
    attributes = {attribute.name: attribute for attribute in node.attribute}
    body = attributes["body"].g
    if node.op_type == "Loop":  # its first inputs are a count and a condition
        return [(n, body.input[n], body.output[n - 1].name) for n in range(2, len(body.input))]
    carried = len(body.input) - attributes["num_scan_inputs"].i
    return [(n, body.input[n], body.output[n].name) for n in range(carried)]


def _slots(node: Node) -> Iterator[Slot]:
    """Yield the state tensors of a recurrent node, or of a loop whose body is a cell."""
    attributes = {attribute.name: attribute for attribute in node.proto.attribute}
    if node.operator in _STATE_PARTS:
        forward = "direction" not in attributes or attributes["direction"].s == b"forward"
        for number, part in enumerate(_STATE_PARTS[node.operator]):
            yield Slot(node, part, _FIRST_STATE_INPUT + number, 1 + number, forward)
    elif node.operator in ("Loop", "Scan"):
        body = attributes["body"].g
        made = {name for inner in body.node for name in inner.output}
        cell = Recurrences(body, names_read(body) - made - {one.name for one in body.initializer})
        directions = attributes.get("scan_input_directions")
        forward = directions is None or not any(directions.ints)
        for number, (place, past, result) in enumerate(carried_values(node.proto)):
            if result in cell.after_cells(past.name):
                yield Slot(node, str(number), place, number, forward)
