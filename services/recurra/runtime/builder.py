"""Building ONNX graphs node by node, with matrix products in float or fixed-scale int8."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

CONTRIB_DOMAIN = "com.microsoft"
INT8_PRODUCT, INT8_LSTM = "MatMulIntegerToFloat", "DynamicQuantizeLSTM"
Weights = NDArray[np.float32]

# Without VNNI, a CPU adds pairs of uint8 x int8 products in 16 bits. 2 x 255 x 63 fits.
_WEIGHT_STEPS = 63
_ACTIVATION_SCALE = np.float32(1 / 127)
_ACTIVATION_ZERO = np.uint8(128)


class Term(NamedTuple):
    """The product `value @ weights`. A `bounded` value lies in [-1, 1], so it may be quantised."""

    value: str
    weights: Weights  # [inputs, outputs]
    bounded: bool


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    """Return a node's attributes by name."""
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def quantized(weights: Weights) -> tuple[NDArray[np.int8], Weights]:
    """Quantise weights symmetrically to 7 bits, and return them with a scale for each column."""
    scales = np.maximum(np.abs(weights).max(0), np.float32(1e-12)) / np.float32(_WEIGHT_STEPS)
    return np.rint(weights / scales).astype(np.int8), scales


class Builder:
    """Collects the nodes and constants of one graph. Values are passed around by name."""

    def __init__(self, names: Iterator[str], int8: bool) -> None:
        self.names, self.int8 = names, int8
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._quantized: dict[tuple[str, ...], str] = {}

    def constant(self, value: Any) -> str:
        """Add a constant, and return its name."""
        self.constants.append(numpy_helper.from_array(np.asarray(value), next(self.names)))
        return self.constants[-1].name

    def many(
        self, operator: str, inputs: Sequence[str], count: int, **attributes: Any
    ) -> list[str]:
        """Add a node with `count` outputs, and return their names."""
        outputs = [next(self.names) for _ in range(count)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def op(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output, and return its name."""
        return self.many(operator, inputs, 1, **attributes)[0]

    def rename(self, value: str, name: str) -> None:
        """Make `value` available under `name` too."""
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def replace_graph(self, model: onnx.ModelProto, **parts: Any) -> onnx.ModelProto:
        """Return a copy of `model` that has the collected nodes in place of its own.

        `parts` may replace its `inputs`, `outputs` and `initializer` too.
        """
        old = model.graph
        kept = {"inputs": old.input, "outputs": old.output, "initializer": old.initializer}
        arguments: dict[str, Any] = kept | parts
        new = helper.make_graph(self.nodes, old.name, **arguments)
        new.initializer.extend(self.constants)
        return helper.make_model(new, opset_imports=model.opset_import, ir_version=model.ir_version)

    def linear(self, terms: Sequence[Term], bias: Weights | None = None, plus: str = "") -> str:
        """Add nodes that sum the terms, `bias` and the value `plus`, and return the sum's name.

        Bounded terms share one int8 product, whose activations have a fixed scale. A scale taken
        from the batch would make a stream's result depend on the other streams in it.
        """
        parts = [plus] if plus else []
        int8_terms = [term for term in terms if term.bounded and self.int8]
        if int8_terms:
            parts.append(self._int8_product(int8_terms, bias))
        parts += [
            self.op("MatMul", term.value, self.constant(term.weights))
            for term in terms
            if not (term.bounded and self.int8)
        ]
        if bias is not None and not int8_terms:
            parts.append(self.constant(bias))
        return reduce(partial(self.op, "Add"), parts)

    def _int8_product(self, terms: Sequence[Term], bias: Weights | None) -> str:
        steps, scales = quantized(np.concatenate([term.weights for term in terms]))
        return self.op(
            INT8_PRODUCT,
            self._quantize(*(term.value for term in terms)),
            self.constant(steps),
            self.constant(_ACTIVATION_SCALE),
            self.constant(scales),
            self.constant(_ACTIVATION_ZERO),
            *([] if bias is None else ["", self.constant(bias)]),
            domain=CONTRIB_DOMAIN,
        )

    def _quantize(self, *values: str) -> str:
        """Quantise values to uint8 and concatenate them, once however many products read them."""
        if values not in self._quantized:
            if len(values) > 1:
                made = self.op("Concat", *map(self._quantize, values), axis=-1)
            else:
                scale, zero = self.constant(_ACTIVATION_SCALE), self.constant(_ACTIVATION_ZERO)
                made = self.op("QuantizeLinear", values[0], scale, zero)
            self._quantized[values] = made
        return self._quantized[values]
