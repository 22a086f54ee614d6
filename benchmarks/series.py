"""Forecasters: accuracy, adaptation, and speed on many sensors against Triton.

`--corpora` holds `etth1/ETTh1.csv.gz` and `cascaded-tanks/dataBenchmark.csv.gz`.
"""

import asyncio
import math
import statistics
import tempfile
import time
from functools import partial

import grpc
import numpy as np
import psutil
import torch

from benchmarks import reference
from benchmarks.peers import triton
from benchmarks.processes import cpu_seconds, recurra_server
from benchmarks.rounds import medians, run_async
from benchmarks.streams import measure
from benchmarks.trained import scores, trained
from recurra.client import AsyncClient, Tensors
from recurra.nn import rtrl
from recurra.store.store import Store
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.wire.tensors import write_tensor_columns

_STREAMS, _A_MESSAGE, _SEEDS = 10_000, 250, 5


def _trained(options, name, recipe, overrides, train, dev=None):
    return trained(options, "forecast", name, overrides, train, dev, recipe)


def accuracy(options):
    """Tabulate the forecasters' errors on ETTh1 and on the cascaded tanks."""
    ett, tanks = (
        options.corpora / "etth1/ETTh1.csv.gz",
        options.corpora / "cascaded-tanks/dataBenchmark.csv.gz",
    )
    rows = {"ETTh1": scores(_trained(options, "etth1", "etth1", [], ett), "etth1", ett)}
    kinds = {
        "gru": [],
        "narx": ["cell=narx", "hidden=16"],
        "delay": ["cell=delay", "layers=3", "taps=32"],
    }
    for kind, settings in kinds.items():
        runs = []
        for seed in range(1, 1 + (_SEEDS if kind == "gru" else 1)):
            name, columns = f"tanks-{kind}-{seed}", ["target_columns=yEst", "input_columns=uEst"]
            store = _trained(
                options, name, "simulate", [*columns, *settings, f"seed={seed}"], tanks, tanks
            )
            runs.append(scores(store, name, tanks, "target_columns=yVal", "input_columns=uVal"))
        rows[f"Tanks, {kind}"] = {
            key: statistics.median(one[key] for one in runs) for key in runs[0]
        }
        rows[f"Tanks, {kind}"]["worst rmse"] = max(one["rmse"] for one in runs)
    return {"Forecasts": rows}


def _write_system(path, count, seed, changed):
    """Write samples of a noisy second-order system, and return the path.

    If `changed`, its input is negated, and its poles and level are moved.
    """
    rng, y, rows = np.random.default_rng(seed), [0.0, 0.0], ["y,u\n"]
    first, second, gain, level = (0.3, 0.3, -0.8, 0.5) if changed else (0.6, -0.2, 1.0, 0.0)
    for u, noise in rng.normal(size=(count, 2)):
        rows.append(f"{y[-1]},{u}\n")
        y.append(first * y[-1] + second * y[-2] + gain * math.tanh(u) + level + 0.1 * noise)
    path.write_text("".join(rows))
    return path


def _rtrl_memory():
    """Return the process's megabytes after 100,000 steps of RTRL, and after a million."""
    weights = (torch.randn(8, 10) / 4).requires_grad_()
    h, sensitivity, sizes = torch.zeros(1, 8), torch.zeros(1, 8, 80), []
    for _ in range(10_000):
        x = torch.randn(100, 1, 1)
        y, sensitivity = rtrl.run("rnn", weights, x, h, sensitivity)
        (y[:, :, :1] - x).square().mean().backward()
        with torch.no_grad():
            weights -= 0.1 * weights.grad
            h, weights.grad = y[-1].detach(), None
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return {"after 100,000 steps": sizes[999], "after 1,000,000": sizes[-1]}


def adapting(options):
    """Compare frozen and adapting forecasters, on data that changes and on data that does not."""
    train = _write_system(options.work / "system.csv", 10_000, 0, False)
    ett = options.corpora / "etth1/ETTh1.csv.gz"
    cases = {
        "No change": (
            "system",
            train,
            ["input_columns=u"],
            _write_system(options.work / "same.csv", 5000, 1, False),
        ),
        "After the change": (
            "system",
            train,
            ["input_columns=u"],
            _write_system(options.work / "new.csv", 5000, 2, True),
        ),
        "ETTh1, a step ahead": ("ett", ett, ["split=8640,2880,2880"], ett),
    }
    rows = {}
    for title, (name, file, settings, test) in cases.items():
        rows[title] = {}
        for kind, on in ("frozen", "false"), ("adapting", "true"):
            store = _trained(options, f"{name}-{kind}", "adapt", [*settings, f"adapt={on}"], file)
            rows[title][kind] = 1000 * scores(store, f"{name}-{kind}", test)["mse"]
    return {"Squared error, thousandths": rows, "RTRL, megabytes": {"Memory": _rtrl_memory()}}


async def _in_columns(address, pid, values, seconds):
    """Measure throughput with `Multiplex` on bare stubs, at one observation a chunk.

    Every stream has one unanswered chunk at all times.
    """
    groups = [range(at, at + _A_MESSAGE) for at in range(0, _STREAMS, _A_MESSAGE)]
    messages = []
    for group in groups:
        message = pb.MultiplexRequest(
            streams=group, kinds=[pb.CHUNK_KIND_TENSORS] * len(group), lengths=[0] * len(group)
        )
        write_tensor_columns([Tensors.of(values[n]) for n in group], message.tensors)
        messages.append(message)
    async with grpc.aio.insecure_channel(address) as channel:
        call, config = InferenceStub(channel).Multiplex(), {"model": "sensor", "resumable": True}
        await call.write(pb.MultiplexRequest(open=[{"config": config, "streams": range(_STREAMS)}]))
        await call.read()
        room, answered = asyncio.Semaphore(len(groups)), 0

        async def send():
            while True:
                for message in messages:
                    await room.acquire()
                    await call.write(message)

        sender, started, cpu_s = asyncio.create_task(send()), time.perf_counter(), cpu_seconds(pid)
        while (elapsed := time.perf_counter() - started) < seconds:
            response = await call.read()
            assert not response.failures
            before, answered = answered, answered + len(response.tensors.data)
            for _ in range(answered // _A_MESSAGE - before // _A_MESSAGE):
                room.release()
        sender.cancel()
        return {
            "items_per_s": answered / elapsed,
            "cpu_us": 1e6 * (cpu_seconds(pid) - cpu_s) / answered,
        }


def sensor_model(options):
    """Train the small forecaster `sensor` if it is missing, and return its store."""
    file = _write_system(options.work / "sensor.csv", 2000, 0, False)
    settings = ["target_columns=y", "layers=2", "hidden=64", "epochs=2"]
    return _trained(options, "sensor", "default", settings, file)


def speed(options):
    """Measure observations a second from many sensors, in Recurra and in Triton."""
    store = sensor_model(options)
    values = [
        {"values": row} for row in np.random.default_rng(0).normal(size=(_STREAMS, 1)).astype("f")
    ]

    async def connect(stack):
        client = await stack.enter_async_context(AsyncClient(address))

        async def start():
            stream = await client.open("sensor")

            async def exchange(rows, _):
                await stream.send(rows[0])
                await stream.receive()

            return exchange

        return await asyncio.gather(*(start() for _ in range(_STREAMS)))

    config = triton.CONFIG.replace("TYPE_INT32", "TYPE_FP32").replace(
        "TYPE_INT64 dims: -1", "TYPE_FP32 dims: [-1, 4]"
    )
    triton.write_repository(
        repository := options.work / "triton-series", store.read("sensor", 1), config
    )
    rows = [[float(one["values"][0]), 1.0] for one in values]

    def theirs():
        figures = triton.perf_analyzer(
            options.peers, *peer, rows, 256, options.seconds, reference.NAME
        )
        return {
            "items_per_s": figures["items_per_s"] / 2,
            "cpu_us": figures["cpu_us"] * 2,
        }  # two numbers a row

    with tempfile.TemporaryDirectory() as alone:
        Store(alone).publish("sensor", store.read("sensor", 1))
        with (
            recurra_server(alone) as (address, pid),
            triton.server(options.peers, repository) as peer,
        ):
            sides = {
                "Recurra, Multiplex on bare stubs": lambda: run_async(
                    _in_columns(address, pid, values, options.seconds)
                ),
                "Recurra, client": partial(
                    measure, connect, pid, [([one], False) for one in values], options.seconds
                ),
                "Triton, perf_analyzer, 256 sequences": theirs,
            }
            return {f"{_STREAMS:,} sensors": medians(options.rounds, sides)}
