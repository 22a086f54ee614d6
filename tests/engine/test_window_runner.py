"""Moving large state between the arena and a graph."""

import tracemalloc

import numpy as np
import onnx.parser
import pytest

from recurra.engine.runners import window
from recurra.runtime.arena import START_ROW, arena_on
from recurra.runtime.buffers import BufferPool
from recurra.runtime.cuda.device_view import on_host
from recurra.runtime.cuda.io_binding import IoBindingGraph
from recurra.runtime.device import Device
from recurra.runtime.session import Graph


def running_total(size, device):
    """Return a runner that adds each window to all of its state, and an arena of eight streams."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 13]>
        g (float[n, 1] x0, float[n, {size}] state) => (float[n, 1] y0, float[n, {size}] next_state)
        {{ next_state = Add(state, x0) y0 = ReduceMax<axes = [1]>(next_state) }}"""
    )
    arena = arena_on(device, 8, size)
    graph = (IoBindingGraph if device.io_binding else Graph)(model, device)
    return window.WindowRunner(graph), arena, [arena.allocate() for _ in range(8)]


@pytest.mark.parametrize("io_binding", [False, True])
def test_each_stream_runs_its_own_windows_and_the_arena_is_only_read(io_binding, monkeypatch):
    monkeypatch.setattr(window, "_PART_STATE_BYTES", 2 * 4 * 3)
    runner, arena, rows = running_total(3, Device(io_binding=io_binding))
    arena.commit(rows, runner.run(arena, rows, 100 * np.float32(rows)[:, None], [1] * 8)[1])
    x = np.arange(1, 9, dtype=np.float32)[:, None]
    y, state = runner.run(arena, [5, START_ROW, 2, 7], x, [3, 1, 2, 2])
    assert y[:, 0].tolist() == [501, 503, 506, 4, 205, 211, 707, 715]
    assert on_host(state).tolist() == [[total] * 3 for total in (506, 4, 211, 715)]
    assert on_host(arena.gather(rows))[:, 0].tolist() == [100 * row for row in rows]


def test_a_step_allocates_no_state():
    runner, arena, rows = running_total(2**20, Device())

    def step():
        arena.commit(rows, runner.run(arena, rows, np.ones((10, 1), np.float32), counts)[1])

    counts = [2, 1, 2, 1, 1, 1, 1, 1]
    step()
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert arena.gather(rows)[:, -1].tolist() == [2 * count for count in counts]


def test_large_state_that_is_not_finite_is_not_committed():
    _, arena, rows = running_total(2**18 + 1, Device())
    state = np.ones((8, arena.state_size), np.float32)
    state[-1, -1] = np.nan
    with pytest.raises(FloatingPointError):
        arena.commit(rows, state)
    assert not arena.gather(rows).any()


def test_a_buffer_is_lent_again_only_when_no_view_of_it_is_left():
    pool = BufferPool(4)
    view = pool.take(3)[:1, :2]
    address = view.ctypes.data
    assert not np.shares_memory(pool.take(3), view)
    del view
    assert pool.take(2).ctypes.data == address
