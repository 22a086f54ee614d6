"""One step of each ONNX recurrent operator, written out as plain nodes.

Each gate has a product of its own, which is faster than one product and a Split.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import onnx

from recurra.runtime.builder import Builder, Term, Weights, attributes_of

# Given a gate's columns, recurrent terms and bias: their sum with the input's projection.
Project = Callable[[slice, Sequence[Term], Weights], str]


class Gates:
    """Builds the pre-activations of one direction's gates, which are numbered in ONNX's order."""

    def __init__(self, builder: Builder, project: Project, hidden: Term, bias: Weights) -> None:
        # hidden.weights: [hidden, gates * hidden]; bias: [2 * gates * hidden], the input's first
        self._builder, self._project, self._hidden = builder, project, hidden
        self._weights, self._biases = hidden.weights, bias.reshape(2, -1)

    def total(self, gate: int, state: str = "") -> str:
        """Build a gate's whole pre-activation. `state`, if given, replaces the hidden state."""
        columns = self._columns(gate)
        term = self._term(columns)._replace(value=state or self._hidden.value)
        return self._project(columns, [term], self._biases[:, columns].sum(0))

    def from_input(self, gate: int) -> str:
        """Build the input's part of a gate's pre-activation."""
        return self._project(self._columns(gate), [], self._biases[0, self._columns(gate)])

    def from_state(self, gate: int) -> str:
        """Build the hidden state's part of a gate's pre-activation."""
        columns = self._columns(gate)
        return self._builder.linear([self._term(columns)], self._biases[1, columns])

    def _columns(self, gate: int) -> slice:
        return slice(gate * len(self._weights), (gate + 1) * len(self._weights))

    def _term(self, columns: slice) -> Term:
        return self._hidden._replace(weights=self._weights[:, columns])


def _lstm(b: Builder, gates: Gates, state: Sequence[str]) -> list[str]:
    """Build an LSTM step. The gates are input, output, forget and cell."""
    kept = b.op("Mul", b.op("Sigmoid", gates.total(2)), state[1])
    added = b.op("Mul", b.op("Sigmoid", gates.total(0)), b.op("Tanh", gates.total(3)))
    cell = b.op("Add", kept, added)
    return [b.op("Mul", b.op("Sigmoid", gates.total(1)), b.op("Tanh", cell)), cell]


def _gru(b: Builder, gates: Gates, state: Sequence[str]) -> list[str]:
    """Build a GRU step that applies the reset gate after the recurrent product, as PyTorch does."""
    recalled = b.op("Mul", b.op("Sigmoid", gates.total(1)), gates.from_state(2))
    return _gru_update(b, gates, state, b.op("Add", gates.from_input(2), recalled))


def _gru_before(b: Builder, gates: Gates, state: Sequence[str]) -> list[str]:
    """Build a GRU step that applies the reset gate before the recurrent product."""
    recalled = b.op("Mul", b.op("Sigmoid", gates.total(1)), state[0])
    return _gru_update(b, gates, state, gates.total(2, recalled))


def _gru_update(b: Builder, gates: Gates, state: Sequence[str], total: str) -> list[str]:
    """Mix the candidate `tanh(total)` with the old state, by the update gate."""
    new = b.op("Tanh", total)
    kept = b.op("Mul", b.op("Sigmoid", gates.total(0)), b.op("Sub", state[0], new))
    return [b.op("Add", new, kept)]


def _rnn(activation: str, b: Builder, gates: Gates, state: Sequence[str]) -> list[str]:
    return [b.op(activation, gates.total(0))]


class Cell(NamedTuple):
    """A kind of recurrent cell: how to build one step of it, and which rewrites it allows."""

    step: Callable[[Builder, Gates, Sequence[str]], list[str]]  # the next state, hidden first
    state_parts: int = 1
    bounded: bool = True  # whether its hidden state lies in [-1, 1]
    # Whether ONNX Runtime's fused kernel may serve whole sequences. That of the simple RNN rounds
    # differently with the size of the batch, and CUDA lacks some of the others.
    fusable: bool = False


# Keyed by the operator and its attributes, less those that have their default value.
_CELLS = {
    ("LSTM",): Cell(_lstm, 2, fusable=True),
    ("GRU", ("linear_before_reset", 1)): Cell(_gru, fusable=True),
    ("GRU",): Cell(_gru_before),
    ("RNN",): Cell(partial(_rnn, "Tanh")),
    ("RNN", ("activations", b"Sigmoid")): Cell(partial(_rnn, "Sigmoid")),
    ("RNN", ("activations", b"Relu")): Cell(partial(_rnn, "Relu"), bounded=False),
}
_DEFAULTS = {"layout": 0, "input_forget": 0, "linear_before_reset": 0, "activations": b"Tanh"}


def cell_of(node: onnx.NodeProto) -> Cell | None:
    """Return the cell that a node computes, or None unless it matches a known one exactly."""
    if node.op_type not in ("LSTM", "GRU", "RNN"):
        return None
    given = attributes_of(node)
    if given.pop("direction", None) == b"reverse":
        return None
    if len(set(given.get("activations", ()))) == 1 and node.op_type == "RNN":
        given["activations"] = given["activations"][0]
    rest = [(k, v) for k, v in given.items() if k != "hidden_size" and _DEFAULTS.get(k) != v]
    return next((cell for key, cell in _CELLS.items() if key == (node.op_type, *rest)), None)
