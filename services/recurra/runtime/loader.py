"""From a stored model's portable graphs to sessions tuned for a device."""

import onnx

from recurra.runtime.device import Device
from recurra.runtime.session import Graph
from recurra.runtime.tune import tune
from recurra.store.manifest import Bundle


class Loader:
    """What a task's pipeline is built from."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        self.recipe, self.files = bundle.manifest.recipe, bundle.files
        self._device = device
        self.int8 = bundle.manifest.int8 and device.kind == "cpu"

    def graph(self, name: str, *, one_step: bool) -> Graph:
        model = onnx.load_from_string(self.files[f"{name}.onnx"])
        if self._device.kind == "cpu":
            model = tune(model, one_step=one_step, int8=self.int8)
        return Graph(model, self._device)
