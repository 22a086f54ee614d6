"""Moving rows within a device's memory, by small graphs that any provider can run."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx.parser
from onnxruntime import OrtValue

from recurra.core.errors import ServerFull, SetupError
from recurra.runtime.cuda.device_view import DeviceView, on_host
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
    # With `y` bound to the buffer of `arena`, this writes in place.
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
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> {name} {SOURCES[name]}'
    )


class DeviceGraph(Graph):
    def run_bound(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> list[Any]:
        """An input is an array or a device's buffer. An output is "host", "device", or the buffer
        to write it to. Gives an `OrtValue` for each."""
        binding = self._session.io_binding()  # a used one would overwrite its earlier outputs
        # A binding on the CPU only points at an array, so these must outlive the run.
        given = {
            name: np.ascontiguousarray(value) if isinstance(value, np.ndarray) else value
            for name, value in inputs.items()
        }
        for name, value in given.items():
            bind = (
                binding.bind_cpu_input
                if isinstance(value, np.ndarray)
                else binding.bind_ortvalue_input
            )
            bind(name, value)
        for name, place in outputs.items():
            if not isinstance(place, str):
                binding.bind_ortvalue_output(name, place)
            elif place == "device":
                binding.bind_output(name, self.device.kind, self.device.index)
            else:
                binding.bind_output(name, "cpu")
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return list(binding.get_outputs())


class GatherScatter:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._graphs = {name: DeviceGraph(helper_model(name), device) for name in SOURCES}

    def fetch(self, rows: DeviceView) -> Array:
        feed = {"table": rows.table, "rows": rows.numbers.ravel()}
        values: Array = self._run("fetch", feed, "host").numpy()
        return values.reshape(*rows.numbers.shape, -1).copy()

    def join(self, one: DeviceView, two: DeviceView) -> DeviceView:
        """Both have one axis of row numbers."""
        feed = {"one": one.table, "first": one.numbers, "two": two.table, "second": two.numbers}
        finite = np.concatenate([one.finite, two.finite])
        return DeviceView(self, self._run("join", feed, "device"), np.arange(len(finite)), finite)

    def scatter(self, arena: Any, to: Sequence[int], state: DeviceView | Array) -> None:
        table, rows = (
            (state.table, state.numbers)
            if isinstance(state, DeviceView)
            else (state, np.arange(len(to)))
        )
        feed = {"arena": arena, "to": np.array(to)[:, None], "table": table, "rows": rows}
        self._run("scatter", feed, arena)

    def grown(self, table: Any, rows: int, width: int, spare_bytes: int) -> Any:
        """A copy of `table` with zeros to make `rows`, if `spare_bytes` would still be free."""
        try:
            spare = self._allocate((spare_bytes // 4,))
            bigger = self._allocate((rows, width))
            del spare
        except Exception as error:  # ONNX Runtime's have no common base
            raise ServerFull(
                f"the server is full: {self._device.name} has no memory left"
            ) from error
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
    """The first call also shows that the device works: it starts, holds data and gives it back."""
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
