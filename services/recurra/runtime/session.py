"""ONNX Runtime sessions, set up for serving."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

from recurra.core.errors import SetupError
from recurra.runtime.device import CUDA_PROVIDER, Device

Array = NDArray[Any]

# ONNX Runtime keeps arithmetic on shapes on the CPU by choice. Any other node there is a fall-back.
_SHAPE_OPERATORS = frozenset(
    {"Add", "Cast", "Concat", "Div", "Equal", "Expand", "Gather", "Identity", "Less", "Mul"}
    | {"Range", "Reshape", "Shape", "Slice", "Squeeze", "Sub", "Unsqueeze", "Where"}
)


class Graph:
    """One ONNX graph loaded on a device. On CUDA, it refuses any fall-back to the CPU."""

    def __init__(self, model: onnx.ModelProto, device: Device, *, optimized: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        if not optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = device.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = False  # it would keep a plan for every batch shape
        options.log_severity_level = 4  # failures reach us as exceptions
        provider: Any = "CPUExecutionProvider"
        if device.io_binding:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if device.kind == "cuda":
            _preload_cuda()
            # TF32 keeps 10 bits of a product, and would not agree with the CPU.
            provider = CUDA_PROVIDER, {"device_id": device.index, "use_tf32": 0}
        self.device = device
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, [provider], enable_fallback=0
        )
        self.input_shapes = {value.name: value.shape for value in self._session.get_inputs()}
        if device.kind == "cuda":
            if self._session.get_providers()[0] != CUDA_PROVIDER:
                raise SetupError("ONNX Runtime could not load its CUDA libraries")
            if strays := {operator for operator, _ in self.cpu_nodes()} - _SHAPE_OPERATORS:
                raise NotImplementedError(f"its {', '.join(sorted(strays))} would run on the CPU")

    def run(self, outputs: Sequence[str], inputs: Mapping[str, Any]) -> list[Any]:
        """Run the graph, and return the named outputs in order."""
        values: list[Array] = self._session.run(outputs, inputs)
        return values

    def run_into(
        self, outputs: Sequence[str], inputs: Mapping[str, Array], into: Mapping[str, Array]
    ) -> list[Array]:
        """Run like `run`, and have further outputs written straight to the arrays in `into`.

        All arrays must be contiguous and on the host.
        """
        binding = self._session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name in outputs:
            binding.bind_output(name)
        for name, array in into.items():
            binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        self._session.run_with_iobinding(binding)
        return [value.numpy().copy() for value in binding.get_outputs()[: len(outputs)]]

    def cpu_nodes(self) -> list[tuple[str, str]]:
        """List the operator and name of each node left to the CPU provider. Needs I/O binding."""
        parts = self._session.get_provider_graph_assignment_info()
        nodes = (
            node for part in parts if part.ep_name != CUDA_PROVIDER for node in part.get_nodes()
        )
        return [(node.op_type, node.name) for node in nodes]


@cache
def _preload_cuda() -> None:
    """Load the CUDA and cuDNN libraries that the `gpu` extra installs."""
    with contextlib.redirect_stdout(sys.stderr):  # it prints what it cannot find
        onnxruntime.preload_dlls()
