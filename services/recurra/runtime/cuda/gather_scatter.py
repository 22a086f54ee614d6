"""Gathering and scattering rows in device memory, by small graphs that any provider can run."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx.parser
from onnxruntime import OrtValue

from recurra.core.errors import ServerFull, SetupError
from recurra.runtime.cuda.device_view import AnyArray, DeviceView, on_host
from recurra.runtime.device import Device
from recurra.runtime.session import Array, Graph

# A table is [rows, width].
SOURCES = {
    "fetch": """(float[a, w] table, int64[n] rows) => (float[n, w] y) {
        y = Gather(table, rows)
    }""",
    "join": """(float[a, w] one, int64[m] first, float[b, w] two, int64[n] second)
    => (float[k, w] y) {
        p = Gather(one, first)
        q = Gather(two, second)
        y = Concat<axis = 0>(p, q)
    }""",
    # With `y` bound to the buffer of `arena`, this writes in target.
    "scatter": """(float[a, w] arena, int64[n, 1] to, float[b, w] table, int64[n] rows)
    => (float[a, w] y) {
        p = Gather(table, rows)
        y = ScatterND(arena, to, p)
    }""",
    "grow": """(float[a, w] table, int64[4] pads) => (float[b, w] y) {
        y = Pad(table, pads)
    }""",
}


def helper_model(name: str) -> onnx.ModelProto:
    """Parse one of `SOURCES` into a model."""
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> {name} {SOURCES[name]}'
    )


class DeviceGraph(Graph):
    """A graph whose inputs and outputs can stay in device memory."""

    def run_bound(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> list[Any]:
        """Run the graph through I/O binding, and return an `OrtValue` for each output.

        An input is a NumPy array or a device buffer. An output's target is "host", "device", or the
        buffer to write it to.
        """
        binding = self._session.io_binding()  # a used one would overwrite its earlier outputs
        # A binding on the CPU only points at an array, so these must outlive the run.
        given = {
            name: np.ascontiguousarray(value) if isinstance(value, np.ndarray) else value
            for name, value in inputs.items()
        }
        for name, value in given.items():
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        for name, target in outputs.items():
            if not isinstance(target, str):
                binding.bind_ortvalue_output(name, target)
            elif target == "device":
                binding.bind_output(name, self.device.kind, self.device.index)
            else:
                binding.bind_output(name, "cpu")
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return list(binding.get_outputs())


class GatherScatter:
    """Copies rows between the tables of one device, and to and from the host."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._graphs = {name: DeviceGraph(helper_model(name), device) for name in SOURCES}

    def fetch(self, rows: DeviceView) -> Array:
        """Copy a view's rows to the host."""
        feed = {"table": rows.table, "rows": rows.numbers.ravel()}
        values: Array = self._run("fetch", feed, "host").numpy()
        return values.reshape(*rows.numbers.shape, -1).copy()

    def join(self, one: DeviceView, two: DeviceView) -> DeviceView:
        """Concatenate two one-dimensional views into a new table."""
        feed = {"one": one.table, "first": one.numbers, "two": two.table, "second": two.numbers}
        finite = np.concatenate([one.finite, two.finite])
        return DeviceView(self, self._run("join", feed, "device"), np.arange(len(finite)), finite)

    def scatter(self, arena: Any, to: Sequence[int], state: AnyArray) -> None:
        """Write `state` to the rows `to` of the table `arena`, in place."""
        on_device = isinstance(state, DeviceView)
        table, rows = (state.table, state.numbers) if on_device else (state, np.arange(len(to)))
        feed = {"arena": arena, "to": np.array(to)[:, None], "table": table, "rows": rows}
        self._run("scatter", feed, arena)

    def grown(self, table: Any, rows: int, width: int, spare_bytes: int) -> Any:
        """Copy `table` into a zero-padded one with `rows` rows, if `spare_bytes` stay free."""
        try:
            spare = self._allocate((spare_bytes // 4,))
            bigger = self._allocate((rows, width))
            del spare
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            message = f"the server is full: {self._device.name} has no memory left"
            raise ServerFull(message) from error
        before = table.shape[0] if isinstance(table, np.ndarray) else table.shape()[0]
        self._run("grow", {"table": table, "pads": np.array([0, 0, rows - before, 0])}, bigger)
        return bigger

    def _allocate(self, shape: Sequence[int]) -> Any:
        kind, index = self._device.kind, self._device.index
        return OrtValue.ortvalue_from_shape_and_type(shape, np.float32, kind, index)

    def _run(self, name: str, feed: Mapping[str, Any], output: Any) -> Any:
        return self._graphs[name].run_bound(feed, {"y": output})[0]


@cache
def gather_scatter_for(device: Device) -> GatherScatter:
    """Return the device's shared `GatherScatter`. The first call tests that the device works."""
    try:
        gather_scatter = GatherScatter(device)
        table = gather_scatter.grown(np.ones((1, 2), np.float32), 2, 2, 4)
        gather_scatter.scatter(table, [1], np.full((1, 2), 7, np.float32))
        values = on_host(DeviceView(gather_scatter, table, np.arange(2), np.ones(2, bool)))
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise SetupError(
            f"{device.name} cannot be used: {cause}. It needs CUDA 13 and cuDNN 9, which the `gpu` "
            "extra brings, and a driver for them; or pass --device cpu"
        ) from error
    if values.tolist() != [[1, 1], [7, 7]]:
        raise SetupError(f"{device.name} does not give back what was written to it")
    return gather_scatter
