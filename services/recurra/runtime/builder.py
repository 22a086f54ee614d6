"""Writing ONNX nodes, and matrix products in float or fixed-scale int8."""

from collections.abc import Iterator, Sequence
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
    """`value @ weights`. A bounded value lies in [-1, 1]."""

    value: str
    weights: Weights  # [inputs, outputs]
    bounded: bool


def quantized(weights: Weights) -> tuple[NDArray[np.int8], Weights]:
    """With a scale for each column."""
    scales = np.maximum(np.abs(weights).max(0), np.float32(1e-12)) / np.float32(_WEIGHT_STEPS)
    return np.rint(weights / scales).astype(np.int8), scales


class Builder:
    """Collects the nodes and constants of one graph."""

    def __init__(self, names: Iterator[str], int8: bool) -> None:
        self.names, self.int8 = names, int8
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._quantized: dict[tuple[str, ...], str] = {}

    def constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), next(self.names)))
        return self.constants[-1].name

    def many(
        self, operator: str, inputs: Sequence[str], count: int, **attributes: Any
    ) -> list[str]:
        outputs = [next(self.names) for _ in range(count)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def op(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.many(operator, inputs, 1, **attributes)[0]

    def rename(self, value: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def linear(self, terms: Sequence[Term], bias: Weights | None = None, plus: str = "") -> str:
        """The sum of the terms, `bias` and the value `plus`. Bounded terms share one int8 product.

        The activations' scale is fixed. One taken from the batch would make a stream's result
        depend on its batch mates.
        """
        parts = [plus] if plus else []
        small = [term for term in terms if term.bounded and self.int8]
        if small:
            parts.append(self._int8_product(small, bias))
        parts += [
            self.op("MatMul", term.value, self.constant(term.weights))
            for term in terms
            if not (term.bounded and self.int8)
        ]
        if bias is not None and not small:
            parts.append(self.constant(bias))
        total = parts[0]
        for part in parts[1:]:
            total = self.op("Add", total, part)
        return total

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
        """The values side by side as uint8, computed once however many products take them."""
        if values not in self._quantized:
            if len(values) > 1:
                made = self.op("Concat", *map(self._quantize, values), axis=-1)
            else:
                scale, zero = self.constant(_ACTIVATION_SCALE), self.constant(_ACTIVATION_ZERO)
                made = self.op("QuantizeLinear", values[0], scale, zero)
            self._quantized[values] = made
        return self._quantized[values]
