"""One step of each ONNX recurrent operator, written out as plain nodes.

Each gate has a product of its own, which is faster than one product and a Split.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import onnx
from onnx import helper

from recurra.runtime.builder import Builder, Term, Weights

# (columns, recurrent terms, bias) -> the input's product for those columns, plus the rest
Project = Callable[[slice, Sequence[Term], Weights], str]


class Gates:
    """The inputs of one direction's gates, numbered in ONNX's order."""

    def __init__(self, builder: Builder, project: Project, hidden: Term, bias: Weights) -> None:
        # Its weights: [hidden, gates * hidden]; bias: [2 * gates * hidden], the input's first
        self._builder, self._project, self._hidden = builder, project, hidden
        self._weights, self._biases = hidden.weights, bias.reshape(2, -1)

    def total(self, gate: int, state: str = "") -> str:
        """With another `state` in place of the hidden one, if it is given."""
        columns = self._columns(gate)
        term = self._term(columns)._replace(value=state or self._hidden.value)
        return self._project(columns, [term], self._biases[:, columns].sum(0))

    def from_input(self, gate: int) -> str:
        return self._project(self._columns(gate), [], self._biases[0, self._columns(gate)])

    def from_state(self, gate: int) -> str:
        columns = self._columns(gate)
        return self._builder.linear([self._term(columns)], self._biases[1, columns])

    def _columns(self, gate: int) -> slice:
        return slice(gate * len(self._weights), (gate + 1) * len(self._weights))

    def _term(self, columns: slice) -> Term:
        return self._hidden._replace(weights=self._weights[:, columns])


def _lstm(b: Builder, gates: Gates, state: Sequence[str]) -> list[str]:
    kept = b.op("Mul", b.op("Sigmoid", gates.total(2)), state[1])
    added = b.op("Mul", b.op("Sigmoid", gates.total(0)), b.op("Tanh", gates.total(3)))
    cell = b.op("Add", kept, added)
    return [b.op("Mul", b.op("Sigmoid", gates.total(1)), b.op("Tanh", cell)), cell]


def _gru(b: Builder, gates: Gates, state: Sequence[str]) -> list[str]:
    recalled = b.op("Mul", b.op("Sigmoid", gates.total(1)), gates.from_state(2))
    return _gru_update(b, gates, state, b.op("Add", gates.from_input(2), recalled))


def _gru_before(b: Builder, gates: Gates, state: Sequence[str]) -> list[str]:
    recalled = b.op("Mul", b.op("Sigmoid", gates.total(1)), state[0])
    return _gru_update(b, gates, state, gates.total(2, recalled))


def _gru_update(b: Builder, gates: Gates, state: Sequence[str], total: str) -> list[str]:
    new = b.op("Tanh", total)
    kept = b.op("Mul", b.op("Sigmoid", gates.total(0)), b.op("Sub", state[0], new))
    return [b.op("Add", new, kept)]


def _rnn(activation: str, b: Builder, gates: Gates, state: Sequence[str]) -> list[str]:
    return [b.op(activation, gates.total(0))]


class Cell(NamedTuple):
    step: Callable[[Builder, Gates, Sequence[str]], list[str]]  # the next state, hidden first
    state_parts: int = 1
    bounded: bool = True  # whether its hidden state lies in [-1, 1]
    # Whether the runtime's own kernel is fit to serve whole sequences. The simple RNN's rounds
    # differently with the size of the batch, and CUDA lacks some.
    fusable: bool = False


# By the operator, and the attributes that make it this equation.
_CELLS = {
    ("LSTM",): Cell(_lstm, 2, fusable=True),
    ("GRU", ("linear_before_reset", 1)): Cell(_gru, fusable=True),
    ("GRU",): Cell(_gru_before),
    ("RNN",): Cell(partial(_rnn, "Tanh")),
    ("RNN", ("activations", b"Sigmoid")): Cell(partial(_rnn, "Sigmoid")),
    ("RNN", ("activations", b"Relu")): Cell(partial(_rnn, "Relu"), bounded=False),
}
_NEUTRAL = {"layout": 0, "input_forget": 0, "linear_before_reset": 0, "activations": b"Tanh"}


def cell_of(node: onnx.NodeProto) -> Cell | None:
    """None unless the node is exactly one of these."""
    if node.op_type not in ("LSTM", "GRU", "RNN"):
        return None
    given = {one.name: helper.get_attribute_value(one) for one in node.attribute}
    if given.pop("direction", None) == b"reverse":
        return None
    if len(set(given.get("activations", ()))) == 1 and node.op_type == "RNN":
        given["activations"] = given["activations"][0]
    rest = [(k, v) for k, v in given.items() if k != "hidden_size" and _NEUTRAL.get(k) != v]
    return next((cell for key, cell in _CELLS.items() if key == (node.op_type, *rest)), None)
