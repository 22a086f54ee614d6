"""Tune a portable graph when it is loaded, so that stored models gain from later work.

Recurrent nodes become matrix products, which may then be int8, or a fused int8 node. A node that is
not exactly one of `cells` is left as it is.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recurra.runtime.builder import CONTRIB_DOMAIN, Builder, Term, Weights
from recurra.runtime.optimize.cells import Cell, Gates, Project, cell_of
from recurra.runtime.optimize.fused_lstm import fused_lstm

_RESHAPES = {"Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_MAX_FOLDED_BYTES = 128 * 2**20
# On whole sequences, a narrower layer is faster as the fused float node than as an int8 loop.
_NARROWEST_SCANNED = 256
_NARROWEST_QUANTIZED = 64  # a thinner product is too cheap to be worth the rounding


def optimize(model: onnx.ModelProto, *, one_step: bool, int8: bool) -> onnx.ModelProto:
    """A faster form of `model`. With `one_step`, it takes only a time axis of length 1."""
    graph = model.graph
    tuner = _Tuner(graph, int8)
    for node in graph.node:
        cell = tuner.cell(node)
        if cell and one_step:
            tuner.expand_step(node, cell)
        elif cell and tuner.should_fuse(node):
            tuner.fuse(node)
        elif cell and tuner.should_scan(node, cell):
            tuner.expand_whole(node, cell)
        elif not tuner.quantize(node):
            tuner.builder.nodes.append(node)
    constants = [*graph.initializer, *tuner.builder.constants]
    tuned = helper.make_graph(tuner.builder.nodes, graph.name, graph.input, graph.output, constants)
    opsets = [*model.opset_import, helper.make_opsetid(CONTRIB_DOMAIN, 1)]
    return helper.make_model(tuned, opset_imports=opsets, ir_version=model.ir_version)


def _is_whole(node: onnx.NodeProto) -> bool:
    """Whether a recurrent node has lengths, and no state in or out."""
    return any(node.input[4:5]) and not any([*node.input[5:], *node.output[1:]])


class _Tuner:
    def __init__(self, graph: onnx.GraphProto, int8: bool) -> None:
        self.builder = Builder((f"tuned_{number}" for number in count()), int8)
        self._producers = {output: node for node in graph.node for output in node.output}
        self._consumers: dict[str, list[onnx.NodeProto | None]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._consumers[name].append(node)
        for output in graph.output:
            self._consumers[output.name].append(None)
        self._fused: set[str] = set()
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:  # weights stored as float16
            widens = node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT
            if widens and node.input[0] in self._tensors:
                self._tensors[node.output[0]] = self._tensors[node.input[0]]

    def cell(self, node: onnx.NodeProto) -> Cell | None:
        """If it is a recurrent node that can be rewritten."""
        if len(node.input) < 4 or any(node.input[7:]):
            return None
        return cell_of(node) if all(name in self._tensors for name in node.input[1:4]) else None

    def should_fuse(self, node: onnx.NodeProto) -> bool:
        wide = self._tensors[node.input[2]].dims[2] >= _NARROWEST_QUANTIZED
        fits = node.op_type == "LSTM" and _is_whole(node) and self._bounded(node.input[0])
        return self.builder.int8 and wide and fits

    def fuse(self, node: onnx.NodeProto) -> None:
        inward, recurrent, bias = map(self._weights, node.input[1:4])
        y = fused_lstm(self.builder, node.input[0], node.input[4], inward, recurrent, bias)
        self.builder.rename(y, node.output[0])

    def should_scan(self, node: onnx.NodeProto, cell: Cell) -> bool:
        if not _is_whole(node):
            return False
        wide = self._tensors[node.input[2]].dims[2] >= _NARROWEST_SCANNED
        return not cell.fusable or (wide and self.builder.int8)

    def quantize(self, node: onnx.NodeProto) -> bool:
        """Rewrite a large product with constant weights, with the bias that follows it, in int8."""
        if node.output[0] in self._fused:
            return True
        if not self.builder.int8 or node.op_type != "MatMul" or node.input[1] not in self._tensors:
            return False
        shape = self._tensors[node.input[1]].dims
        if len(shape) != 2 or min(shape) < _NARROWEST_QUANTIZED or not self._bounded(node.input[0]):
            return False
        name, bias = node.output[0], None
        after, *others = self._consumers[name] or [None]
        if after and not others and after.op_type == "Add":
            addend = self._tensors.get(after.input[1])
            if addend and addend.dims == shape[1:]:
                name, bias = after.output[0], self._weights(after.input[1])
                self._fused.add(name)
        term = Term(node.input[0], self._weights(node.input[1]), bounded=True)
        self.builder.rename(self.builder.linear([term], bias), name)
        return True

    def expand_step(self, node: onnx.NodeProto, cell: Cell) -> None:
        b = self.builder
        (inward,), (recurrent,), (bias,) = map(self._weights, node.input[1:4])
        state = node.input[5 : 5 + cell.state_parts]  # each [1, batch, hidden], like x
        gates = Gates(
            b,
            self._projector(node.input[0], inward.T),
            Term(state[0], recurrent.T, cell.bounded),
            bias,
        )
        state = cell.step(b, gates, state)
        y = b.op("Unsqueeze", state[0], b.constant([1]))
        for value, name in zip([y, *state], node.output, strict=False):
            if name:
                b.rename(value, name)

    def expand_whole(self, node: onnx.NodeProto, cell: Cell) -> None:
        b, x, lengths = self.builder, node.input[0], node.input[4]
        lengths = b.op("Cast", lengths, to=onnx.TensorProto.INT64)
        outputs = []
        for backward, weights in enumerate(zip(*map(self._weights, node.input[1:4]), strict=True)):
            if backward:  # mirrored within each row's length, so padding stays last
                mirrored = b.op("ReverseSequence", x, lengths)
                self._producers[mirrored] = helper.make_node("Identity", [x], [mirrored])
                y = b.op("ReverseSequence", self._scan(cell, mirrored, *weights), lengths)
            else:
                y = self._scan(cell, x, *weights)
            outputs.append(b.op("Unsqueeze", y, b.constant([1])))
        b.rename(b.op("Concat", *outputs, axis=1), node.output[0])

    def _scan(self, cell: Cell, x: str, inward: Weights, recurrent: Weights, bias: Weights) -> str:
        """[time, batch, hidden]. The input's products are made for all steps at once."""
        b = self.builder
        body, project = Builder(b.names, b.int8), self._projector(x, inward.T)
        scanned: dict[str, str] = {}  # outside the loop, by its name inside

        def project_outside(columns: slice, terms: Sequence[Term], bias: Weights) -> str:
            name = next(b.names)
            scanned[name] = project(columns, [], bias)
            return body.linear(terms, plus=name)

        state = [next(b.names) for _ in range(cell.state_parts)]
        after = cell.step(
            body,
            Gates(body, project_outside, Term(state[0], recurrent.T, cell.bounded), bias),
            state,
        )
        after.append(body.op("Identity", after[0]))
        inputs, outputs = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
            for names in ([*state, *scanned], after)
        )
        loop = helper.make_graph(body.nodes, next(b.names), inputs, outputs, body.constants)
        shape = b.op(
            "Concat", b.op("Shape", x, start=1, end=2), b.constant(recurrent.shape[1:]), axis=0
        )
        start = [b.op("ConstantOfShape", shape)] * len(state)
        given = [*start, *scanned.values()]
        return b.many("Scan", given, len(after), body=loop, num_scan_inputs=len(scanned))[-1]

    def _projector(self, x: str, weights: Weights) -> Project:
        b, source = self.builder, self._producers.get(x)
        bounded = self._bounded(x)

        def multiply(columns: slice, terms: Sequence[Term], bias: Weights) -> str:
            return b.linear([Term(x, weights[:, columns], bounded), *terms], bias)

        if not source or source.op_type != "Gather" or source.input[0] not in self._tensors:
            return multiply
        table, ids = source.input
        if self._tensors[table].dims[0] * weights.shape[1] * 4 > _MAX_FOLDED_BYTES:
            return multiply

        def look_up(columns: slice, terms: Sequence[Term], bias: Weights) -> str:
            # x is an embedding, so ONNX Runtime works out the whole table's product at load.
            folded = b.linear([Term(table, weights[:, columns], False)], bias)
            return b.linear(terms, plus=b.op("Gather", folded, ids))

        return look_up

    def _bounded(self, value: str) -> bool:
        """Whether `value` is sure to lie in [-1, 1]."""
        node = self._producers.get(value)
        if node is None:
            return False
        if node.op_type in _RESHAPES:
            return self._bounded(node.input[0])
        cell = self.cell(node)
        return node.op_type == "Tanh" or bool(cell and cell.bounded and value in node.output[:2])

    def _weights(self, name: str) -> Weights:
        return numpy_helper.to_array(self._tensors[name]).astype(np.float32)
