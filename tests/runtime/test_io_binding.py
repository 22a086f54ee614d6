"""State that stays on a device. The CPU provider stands in for CUDA, but under `make test-gpu`."""

import numpy as np
import pytest

from fixtures.audio import noise_audio
from fixtures.engines import config_for, predict_alone, run_until_idle
from fixtures.environment import ROOT, bound_device
from fixtures.models import EVERY_MODEL, TAGGERS
from fixtures.results import Near, join_passages
from fixtures.text import TEXT
from recurra.api.config import StreamConfig
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS, predict_all
from recurra.core.errors import ServerFull
from recurra.core.limits import Limits
from recurra.engine import checkpointing
from recurra.engine.engine import Engine
from recurra.kinds.audio import AudioFormat
from recurra.kinds.chunks import FLUSH
from recurra.kinds.columns import output_size
from recurra.runtime import arena
from recurra.runtime.cuda import gather_scatter
from recurra.runtime.cuda.device_view import on_host
from recurra.runtime.device import Device
from recurra.store.store import Store


def both(store, name, limits=LIMITS):
    return [Catalog(store, on, limits, int8=False).get(name) for on in (Device(), bound_device())]


def sample(model):
    return noise_audio(AudioFormat(8000), 2, 1) if model.pipeline.takes_audio else TEXT


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_it_agrees_with_the_cpu_and_takes_up_its_checkpoints_and_back(store, name):
    plain, bound = both(store, name)
    one = sample(plain)
    expected = Near(predict_alone(plain, one))
    assert predict_alone(bound, one) == expected != []
    data, results, saved = getattr(one, "data", one), [[]], b""
    third = len(data) // 3
    for model, chunks in (
        (plain, [data[:third]]),
        (bound, [data[third:-third]]),
        (plain, [data[-third:], FLUSH]),
    ):
        engine = Engine(LIMITS)
        call = engine.start_call()
        stream = engine.resume(
            call, 0, model, config_for(one, True), saved, output_size(results[0])
        )
        for chunk in chunks:
            engine.feed(stream, chunk)
        run_until_idle(engine, call, results)
        saved = checkpointing.save([stream])[0].data
    assert join_passages(results[0]) == expected


def test_the_starters_agree_with_the_cpu():
    from recurra.kinds.audio import Audio

    for name in ("en-pos", "en-pos-live", "en-zh", "en-speech"):
        models = both(Store(ROOT / "models"), name)
        inputs = (
            [Audio.read(ROOT / "examples/spoken.flac")]
            if name == "en-speech"
            else TEXT.split("\n") * 20
        )
        wanted, got = (
            [result.items for result in predict_all(Engine(LIMITS), model, inputs)]
            for model in models
        )
        assert got == Near(wanted)


@pytest.mark.parametrize("name", ["lstm-lookahead-tagger", "translator-lstm"])
def test_no_state_or_memory_crosses_to_the_host(store, monkeypatch, name):
    model, crossed, run = both(store, name)[1], set(), gather_scatter.DeviceGraph.run_bound

    def watched(graph, inputs, outputs):
        crossed.update(
            key
            for key, value in inputs.items()
            if isinstance(value, np.ndarray) and value.dtype.kind == "f"
        )
        crossed.update(key for key, place in outputs.items() if place == "host")
        return run(graph, inputs, outputs)

    monkeypatch.setattr(gather_scatter.DeviceGraph, "run_bound", watched)
    predict_all(Engine(LIMITS), model, [TEXT[:length] for length in range(5, 70, 7)])
    results = {"label", "score"} if name in TAGGERS else {"best_scores", "best_ids", "padding"}
    assert {key for key in crossed if not key.endswith(".check")} == results


def test_the_arena_writes_in_place_keeps_its_rows_as_it_grows_and_hands_out_clean_ones(monkeypatch):
    monkeypatch.setattr(arena, "_FIRST_DEVICE_ROWS", 2)
    table, wanted = arena.DeviceArena(50, 3, bound_device()), {}
    for number in range(50):
        row = table.allocate()
        assert on_host(table.gather([row])).tolist() == [[0, 0, 0]]
        address = table._table.data_ptr()
        table.commit([row], np.full((1, 3), number, np.float32))
        assert table._table.data_ptr() == address
        wanted[row] = [number] * 3
    with pytest.raises(FloatingPointError):
        table.commit([1, 2], np.array([[9, 9, 9], [0, np.inf, 0]], np.float32))
    table.release(7)
    wanted[table.allocate()] = [0, 0, 0]
    assert on_host(table.gather([*wanted])).tolist() == [*wanted.values()]


def test_a_state_that_is_not_finite_fails_only_its_stream(store):
    model, engine = both(store, "lstm-tagger")[1], Engine(LIMITS)
    call = engine.start_call()
    streams = [engine.open(call, number, model, StreamConfig()) for number in range(3)]
    for stream in streams:
        engine.feed(stream, "The ")
    run_until_idle(engine, call, results := [[], [], []])
    model.arena._store([streams[1].row], np.full((1, model.arena.state_size), np.nan, np.float32))
    for stream in streams:
        engine.feed(stream, "old dog ")
    run_until_idle(engine, call, results, may_fail=1)
    assert (list(call.streams), results[0], results[2]) == (
        [0, 2],
        *[predict_alone(model, "The old dog")] * 2,
    )


def test_a_full_device_refuses_new_streams_and_keeps_the_old(store, monkeypatch):
    monkeypatch.setattr(arena, "_FIRST_DEVICE_ROWS", 3)
    model, engine = both(store, "gru-lookahead-tagger", Limits())[1], Engine(Limits())
    call, expected = engine.start_call(), predict_alone(model, TEXT)
    streams = [engine.open(call, number, model, StreamConfig()) for number in range(3)]
    engine.feed(streams[0], TEXT[:30])
    run_until_idle(engine, call, results := [[]])
    with monkeypatch.context() as patch:
        patch.setattr(arena, "_WORKING_BYTES", 2**60)  # a real allocation, which really fails
        with pytest.raises(ServerFull, match="no memory left"):
            engine.open(call, 3, model, StreamConfig())
        assert engine.stream_permits.taken == 3
        engine.feed(streams[0], TEXT[30:])
        engine.close(streams[0])
        run_until_idle(engine, call, results)
        assert results[0] == expected
        engine.open(call, 3, model, StreamConfig())  # in the row that has come free
    engine.open(call, 4, model, StreamConfig())
