"""From a stored model's portable graphs to sessions tuned for a device."""

import onnx

from recurra.runtime.builder import INT8_LSTM, INT8_PRODUCT
from recurra.runtime.cuda.io_binding import IoBindingGraph
from recurra.runtime.device import Device
from recurra.runtime.optimize.convolutions import as_products
from recurra.runtime.optimize.recurrent import optimize
from recurra.runtime.session import Graph
from recurra.store.manifest import Bundle


class Loader:
    """What a task's pipeline is built from."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        self.recipe, self.files = bundle.manifest.recipe, bundle.files
        self._device, self._int8 = device, bundle.manifest.int8
        self.precision = "float32"  # until a graph is loaded that has int8 products

    def graph(self, name: str, *, one_step: bool, ours: bool = True) -> Graph:
        """One that is not `ours` is tuned only for int8, in which form it has been checked."""
        model = onnx.load_from_string(self.files[f"{name}.onnx"])
        device = self._device
        model = model if ours or device.io_binding else as_products(model)
        if (int8 := self._int8 and not device.io_binding) or ours:
            model = optimize(model, one_step=one_step, int8=int8)
        if has_int8(model.graph):
            self.precision = "int8"
        return IoBindingGraph(model, device) if device.io_binding else Graph(model, device)


def has_int8(graph: onnx.GraphProto) -> bool:
    return any(
        node.op_type in (INT8_PRODUCT, INT8_LSTM)
        or any(has_int8(attribute.g) for attribute in node.attribute)
        for node in graph.node
    )
