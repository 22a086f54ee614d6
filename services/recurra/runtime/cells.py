"""One step of each ONNX recurrent operator, written out as plain nodes.

Each gate has a product of its own, which is faster than one product and a Split.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from recurra.runtime.builder import Builder, Term, Weights

# (columns, recurrent terms, bias) -> the input's product for those columns, plus the rest
Project = Callable[[slice, Sequence[Term], Weights], str]


class Gates:
    """The inputs of one direction's gates, numbered in ONNX's order."""

    def __init__(
        self, builder: Builder, project: Project, hidden: str, weights: Weights, bias: Weights
    ) -> None:
        # weights: [hidden, gates * hidden]; bias: [2 * gates * hidden], the input's half first
        self._builder, self._project, self._hidden = builder, project, hidden
        self._weights, self._biases = weights, bias.reshape(2, -1)

    def total(self, gate: int) -> str:
        columns = self._columns(gate)
        return self._project(columns, [self._term(columns)], self._biases[:, columns].sum(0))

    def from_input(self, gate: int) -> str:
        return self._project(self._columns(gate), [], self._biases[0, self._columns(gate)])

    def from_state(self, gate: int) -> str:
        columns = self._columns(gate)
        return self._builder.linear([self._term(columns)], self._biases[1, columns])

    def _columns(self, gate: int) -> slice:
        return slice(gate * len(self._weights), (gate + 1) * len(self._weights))

    def _term(self, columns: slice) -> Term:
        return Term(self._hidden, self._weights[:, columns], bounded=True)


def _lstm(b: Builder, gates: Gates, state: Sequence[str]) -> list[str]:
    kept = b.op("Mul", b.op("Sigmoid", gates.total(2)), state[1])
    added = b.op("Mul", b.op("Sigmoid", gates.total(0)), b.op("Tanh", gates.total(3)))
    cell = b.op("Add", kept, added)
    return [b.op("Mul", b.op("Sigmoid", gates.total(1)), b.op("Tanh", cell)), cell]


def _gru(b: Builder, gates: Gates, state: Sequence[str]) -> list[str]:
    recalled = b.op("Mul", b.op("Sigmoid", gates.total(1)), gates.from_state(2))
    new = b.op("Tanh", b.op("Add", gates.from_input(2), recalled))
    kept = b.op("Mul", b.op("Sigmoid", gates.total(0)), b.op("Sub", state[0], new))
    return [b.op("Add", new, kept)]


def _rnn(b: Builder, gates: Gates, state: Sequence[str]) -> list[str]:
    return [b.op("Tanh", gates.total(0))]


class Cell(NamedTuple):
    step: Callable[[Builder, Gates, Sequence[str]], list[str]]  # the next state, hidden first
    state_parts: int
    attributes: dict[str, int]  # what a node must say for `step` to be its equation


CELLS = {
    "LSTM": Cell(_lstm, 2, {}),
    "GRU": Cell(_gru, 1, {"linear_before_reset": 1}),
    "RNN": Cell(_rnn, 1, {}),
}
