"""Loading a stored model's portable graphs into sessions that are optimised for a device."""

from collections.abc import Sequence

import onnx

from recurra.runtime.builder import INT8_LSTM, INT8_PRODUCT
from recurra.runtime.cuda.io_binding import IoBindingGraph
from recurra.runtime.device import Device
from recurra.runtime.optimize.convolutions import as_products
from recurra.runtime.optimize.editable import graphs
from recurra.runtime.optimize.passes import apply, usable
from recurra.runtime.optimize.recurrent import optimize
from recurra.runtime.session import Graph
from recurra.store.manifest import Bundle


class Loader:
    """Gives a task's pipeline the recipe, files and graphs of one model version."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        self.recipe, self.files = bundle.manifest.recipe, bundle.files
        self._device, self._int8 = device, bundle.manifest.int8
        self.precision = "float32"  # until a graph is loaded that has int8 products

    def graph(
        self,
        name: str,
        *,
        one_step: bool = False,
        ours: bool = True,
        passes: Sequence[str] | None = None,
    ) -> Graph:
        """Load and optimise `NAME.onnx`. With `one_step`, its time axis has length 1.

        An imported graph gets only the rewrites that were verified when it was imported. Those are
        its `passes`. If it has no such list (`ours=False`), its short convolutions are rewritten,
        and its recurrent nodes for int8.
        """
        model = onnx.load_from_string(self.files[f"{name}.onnx"])
        device = self._device
        int8 = self._int8 and not device.io_binding
        if passes is not None:
            model = apply(model, usable(passes, int8=int8, cuda=device.io_binding))
        else:
            model = model if ours or device.io_binding else as_products(model)
            if int8 or ours:
                model = optimize(model, one_step=one_step, int8=int8)
        if has_int8(model.graph):
            self.precision = "int8"
        return IoBindingGraph(model, device) if device.io_binding else Graph(model, device)


def has_int8(graph: onnx.GraphProto) -> bool:
    """Return whether a graph or any of its subgraphs has a quantised node."""
    return any(node.op_type in (INT8_PRODUCT, INT8_LSTM) for g in graphs(graph) for node in g.node)
