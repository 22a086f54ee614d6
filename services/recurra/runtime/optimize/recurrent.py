"""Optimises and quantises a portable graph as it is loaded.

Doing so at load time lets stored models gain from later releases. Recurrent nodes become matrix
products, which may then be int8, or a fused int8 node. A node that does not match one of `cells`
exactly is left as it is.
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

# The inputs of an ONNX recurrent node are X, W, R, B, lengths, the initial state and peepholes.
_WEIGHTS, _RECURRENT, _LENGTHS, _STATE, _PEEPHOLES = slice(1, 4), 2, 4, 5, 7
_RESHAPES = {"Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_MAX_FOLDED_BYTES = 128 * 2**20
# On whole sequences, a narrower layer is faster as the fused float node than as an int8 loop.
_NARROWEST_SCANNED = 256
_NARROWEST_QUANTIZED = 64  # a thinner product is too cheap to be worth the rounding


def optimize(model: onnx.ModelProto, *, one_step: bool, int8: bool) -> onnx.ModelProto:
    """Return a faster form of `model`. With `one_step`, it takes only a time axis of length 1."""
    optimizer = _Optimizer(model.graph, int8)
    for node in model.graph.node:
        cell = optimizer.cell(node)
        if cell and one_step:
            optimizer.expand_step(node, cell)
        elif cell and optimizer.should_fuse(node):
            optimizer.fuse(node)
        elif cell and optimizer.should_scan(node, cell):
            optimizer.expand_whole(node, cell)
        elif not optimizer.quantize(node):
            optimizer.builder.nodes.append(node)
    optimized = optimizer.builder.replace_graph(model)
    optimized.opset_import.append(helper.make_opsetid(CONTRIB_DOMAIN, 1))
    return optimized


def _is_whole(node: onnx.NodeProto) -> bool:
    """Return whether a recurrent node runs whole sequences: lengths in, and no state in or out."""
    return any(node.input[_LENGTHS:_STATE]) and not any([*node.input[_STATE:], *node.output[1:]])


class _Optimizer:
    """Rewrites the nodes of one graph into `builder`."""

    def __init__(self, graph: onnx.GraphProto, int8: bool) -> None:
        self.builder = Builder((f"tuned_{number}" for number in count()), int8)
        self._producers = {output: node for node in graph.node for output in node.output}
        self._consumers: dict[str, list[onnx.NodeProto | None]] = defaultdict(list)
        for output in graph.output:  # None stands for the caller
            self._consumers[output.name].append(None)
        self._fused: set[str] = set()  # the outputs of Add nodes that became a product's bias
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            for name in node.input:
                self._consumers[name].append(node)
            # Weights may be stored as float16.
            widens = node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT
            if widens and node.input[0] in self._tensors:
                self._tensors[node.output[0]] = self._tensors[node.input[0]]

    def cell(self, node: onnx.NodeProto) -> Cell | None:
        """Return the node's cell, if it is recurrent with constant weights and no peepholes."""
        weights = node.input[_WEIGHTS]
        constant = len(weights) == 3 and all(name in self._tensors for name in weights)
        return cell_of(node) if constant and not any(node.input[_PEEPHOLES:]) else None

    def should_fuse(self, node: onnx.NodeProto) -> bool:
        """Return whether a recurrent node should become the fused int8 LSTM."""
        wide = self._tensors[node.input[_RECURRENT]].dims[2] >= _NARROWEST_QUANTIZED
        fits = node.op_type == "LSTM" and _is_whole(node) and self._bounded(node.input[0])
        return self.builder.int8 and wide and fits

    def fuse(self, node: onnx.NodeProto) -> None:
        """Rewrite an LSTM node as the fused int8 one."""
        inward, recurrent, bias = map(self._weights, node.input[_WEIGHTS])
        y = fused_lstm(self.builder, node.input[0], node.input[_LENGTHS], inward, recurrent, bias)
        self.builder.rename(y, node.output[0])

    def should_scan(self, node: onnx.NodeProto, cell: Cell) -> bool:
        """Return whether a recurrent node should become a Scan loop of matrix products."""
        if not _is_whole(node):
            return False
        wide = self._tensors[node.input[_RECURRENT]].dims[2] >= _NARROWEST_SCANNED
        return not cell.fusable or (wide and self.builder.int8)

    def quantize(self, node: onnx.NodeProto) -> bool:
        """Rewrite in int8 a large product with constant weights, and the bias that follows it.

        Returns False if the node must be kept as it is.
        """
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
        """Rewrite a recurrent node as the matrix products of a single time step."""
        b = self.builder
        (inward,), (recurrent,), (bias,) = map(self._weights, node.input[_WEIGHTS])
        state = node.input[_STATE:][: cell.state_parts]  # each [1, batch, hidden], like x
        hidden = Term(state[0], recurrent.T, cell.bounded)
        project = self._projector(node.input[0], inward.T)
        state = cell.step(b, Gates(b, project, hidden, bias), state)
        y = b.op("Unsqueeze", state[0], b.constant([1]))
        for value, name in zip([y, *state], node.output, strict=False):
            if name:
                b.rename(value, name)

    def expand_whole(self, node: onnx.NodeProto, cell: Cell) -> None:
        """Rewrite a recurrent node as one Scan loop for each direction."""
        b, x, lengths = self.builder, node.input[0], node.input[_LENGTHS]
        lengths = b.op("Cast", lengths, to=onnx.TensorProto.INT64)
        outputs = []
        for backward, weights in enumerate(
            zip(*map(self._weights, node.input[_WEIGHTS]), strict=True)
        ):
            if backward:  # mirrored within each row's length, so padding stays last
                mirrored = b.op("ReverseSequence", x, lengths)
                self._producers[mirrored] = helper.make_node("Identity", [x], [mirrored])
                y = b.op("ReverseSequence", self._scan(cell, mirrored, *weights), lengths)
            else:
                y = self._scan(cell, x, *weights)
            outputs.append(b.op("Unsqueeze", y, b.constant([1])))
        b.rename(b.op("Concat", *outputs, axis=1), node.output[0])

    def _scan(self, cell: Cell, x: str, inward: Weights, recurrent: Weights, bias: Weights) -> str:
        """Build one direction's loop, whose output is [time, batch, hidden].

        The input's products are computed for all steps at once, outside the loop.
        """
        b = self.builder
        body, project = Builder(b.names, b.int8), self._projector(x, inward.T)
        scanned: dict[str, str] = {}  # each scanned value's name outside the loop, by that inside

        def project_outside(columns: slice, terms: Sequence[Term], bias: Weights) -> str:
            name = next(b.names)
            scanned[name] = project(columns, [], bias)
            return body.linear(terms, plus=name)

        state = [next(b.names) for _ in range(cell.state_parts)]
        hidden = Term(state[0], recurrent.T, cell.bounded)
        after = cell.step(body, Gates(body, project_outside, hidden, bias), state)
        after.append(body.op("Identity", after[0]))
        inputs, outputs = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
            for names in ([*state, *scanned], after)
        )
        loop = helper.make_graph(body.nodes, next(b.names), inputs, outputs, body.constants)
        batch = b.op("Shape", x, start=1, end=2)
        shape = b.op("Concat", batch, b.constant(recurrent.shape[1:]), axis=0)
        start = [b.op("ConstantOfShape", shape)] * len(state)
        given = [*start, *scanned.values()]
        return b.many("Scan", given, len(after), body=loop, num_scan_inputs=len(scanned))[-1]

    def _projector(self, x: str, weights: Weights) -> Project:
        """Return a function that projects `x` for a gate. Embeddings become table look-ups."""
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
        """Return whether `value` is sure to lie in [-1, 1]."""
        node = self._producers.get(value)
        if node is None:
            return False
        if node.op_type in _RESHAPES:
            return self._bounded(node.input[0])
        cell = self.cell(node)
        return node.op_type == "Tanh" or bool(cell and cell.bounded and value in node.output[:2])

    def _weights(self, name: str) -> Weights:
        return numpy_helper.to_array(self._tensors[name]).astype(np.float32)
