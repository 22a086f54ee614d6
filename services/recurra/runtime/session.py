"""One loaded ONNX graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

from recurra.core.errors import SetupError
from recurra.runtime.device import CUDA_PROVIDER, Device

Array = NDArray[Any]


class Graph:
    def __init__(self, model: onnx.ModelProto, device: Device) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = device.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = False  # it would keep a plan for every batch shape
        options.log_severity_level = 4  # failures reach us as exceptions
        provider = CUDA_PROVIDER if device.kind == "cuda" else "CPUExecutionProvider"
        if device.kind == "cuda":
            onnxruntime.preload_dlls()
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, [provider], enable_fallback=0
        )
        if self._session.get_providers()[0] != provider:
            raise SetupError("ONNX Runtime could not start CUDA; check the driver and cuDNN")
        self.input_shapes = {value.name: value.shape for value in self._session.get_inputs()}

    def run(self, outputs: Sequence[str], inputs: Mapping[str, Array]) -> list[Array]:
        values: list[Array] = self._session.run(outputs, inputs)
        return values
