"""Every task's bulk throughput by every interface, as a fraction of its bare graphs' rate.

The bare rate is that of ONNX Runtime alone: the time spent inside it while the inputs are answered
in-process. A single stream is never batched, so it is compared with the graphs on one input at a
time. Each interface is timed until the last answer is read.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice

import grpc
import onnxruntime

from benchmarks.cases import as_files, every_case
from benchmarks.one_input import cost
from benchmarks.processes import CLIENT_CORE, SERVER_CORE, on_core, pin, recurra_server
from benchmarks.rounds import medians, run_async
from recurra.api.config import StreamConfig
from recurra.api.predictor import Request
from recurra.catalog.local import Local
from recurra.client import FLUSH, AsyncClient, Image, load
from recurra.v1 import open_inference_pb2 as open_pb
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.wire.messages import write_config

_BATCH, _STREAMS = 256, 128
_ANY_SIZE = [("grpc.max_receive_message_length", -1)]


@contextmanager
def _time_in_graphs():
    """Add the seconds spent inside ONNX Runtime to the one-item list that this yields."""
    spent, run = [0.0], onnxruntime.InferenceSession.run

    def timed(*given):
        started = time.perf_counter()
        outputs = run(*given)
        spent[0] += time.perf_counter() - started
        return outputs

    onnxruntime.InferenceSession.run = timed
    try:
        yield spent
    finally:
        onnxruntime.InferenceSession.run = run


def _seconds(work, *given):
    started = time.perf_counter()
    result = work(*given)
    if asyncio.iscoroutine(result):
        run_async(result)
    return time.perf_counter() - started


def _batches(inputs):
    return (inputs[at : at + _BATCH] for at in range(0, len(inputs), _BATCH))


def _as_chunk(data):
    """Return an input as one stream chunk, and its audio format if it has one."""
    chunks, audio = Request([data], 0, False).as_stream()
    return (b"".join(chunks) if audio else chunks[0]), audio


def in_process(local, case, inputs):
    """Answer the inputs with `Local`, in batches."""
    for batch in _batches(inputs):
        local.predict_many(case.name, batch, decoding=case.decoding)


async def predict(address, case, inputs):
    """Send the inputs in `Predict` calls, two at a time."""

    async def send(batches):
        for batch in batches:
            await client.predict_many(case.name, batch, decoding=case.decoding)

    async with AsyncClient(address) as client:
        await asyncio.gather(*map(send, [_batches(inputs)] * 2))


async def multiplexed(address, case, chunks):
    """Send the chunks over `_STREAMS` streams of one client, flushing after each."""

    async def send(own):
        options = {"finals_only": True, "decoding": case.decoding, "audio": chunks[0][1]}
        async with await client.open(case.name, **options) as stream:
            for chunk, _ in own:
                await stream.send(chunk)
                await stream.flush()
                while stream.pending:
                    await stream.receive()

    async with AsyncClient(address) as client:
        await asyncio.gather(*map(send, [iter(chunks)] * _STREAMS))


async def one_stream(address, case, chunks):
    """Send every chunk on one stream, a message each, without waiting for answers."""
    named = [load.single_request(chunk, True, audio) for chunk, audio in chunks]
    config = write_config(case.name, StreamConfig(True, case.decoding, chunks[0][1]))
    named[0][1].config.CopyFrom(config)
    async with grpc.aio.insecure_channel(address, _ANY_SIZE) as channel:
        async for _ in getattr(InferenceStub(channel), named[0][0])(one for _, one in named):
            pass


async def open_protocol(address, case, inputs):
    """Send text inputs through the Open Inference Protocol, two batches at a time."""

    async def send(batches):
        for batch in batches:
            request = open_pb.InferRequest(model_name=case.name, outputs=[{"name": "text"}])
            strings = {"bytes_contents": map(str.encode, batch)}
            request.inputs.add(
                name="text", datatype="BYTES", shape=[len(batch), 1], contents=strings
            )
            request.parameters["score_only"].bool_param = case.decoding.score_only
            await infer(request.SerializeToString())

    async with grpc.aio.insecure_channel(address, _ANY_SIZE) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        await asyncio.gather(*map(send, [_batches(inputs)] * 2))


def _command(store, case, files):
    command = [sys.executable, "-m", "recurra.cli", "predict", case.name, "--models", store.root]
    command += ["--score"] * case.decoding.score_only
    subprocess.run(on_core(SERVER_CORE, *command, *files), check=True, capture_output=True)


def _shares(store, address, case, seconds, folder):
    """Return one model's throughput by each interface, as a fraction of ONNX Runtime's alone."""
    local = Local(store.root, device="cpu")
    pin(SERVER_CORE)
    trial = case.inputs[: 8 if isinstance(case.inputs[0], Image) else _BATCH]
    in_process(local, case, trial[:4])
    count = int(len(trial) * seconds / _seconds(in_process, local, case, trial))
    inputs = list(islice(cycle(case.inputs), count))
    with _time_in_graphs() as bare:
        spent = {"In-process": _seconds(in_process, local, case, inputs)}
    chunks = list(map(_as_chunk, inputs))
    few = chunks[: max(8, count // 8)]
    with _time_in_graphs() as bare_alone:
        flushed = (part for chunk, _ in few for part in (chunk, FLUSH))
        for _ in local.stream(
            case.name, flushed, finals_only=True, decoding=case.decoding, audio=few[0][1]
        ):
            pass
    pin(CLIENT_CORE)
    spent["Predict"] = _seconds(predict, address, case, inputs)
    spent["Multiplexed"] = _seconds(multiplexed, address, case, chunks)
    alone = {"Bare alone, a second": len(few) / bare_alone[0]}
    alone["One stream"] = bare_alone[0] / _seconds(one_stream, address, case, few)
    if isinstance(inputs[0], str):
        spent["Open protocol"] = _seconds(open_protocol, address, case, inputs)
    one, many = (as_files(case.name, part, folder) for part in (inputs[:1], inputs))
    spent["CLI"] = _seconds(_command, store, case, many) - _seconds(_command, store, case, one)
    return (
        {"Bare, a second": count / bare[0]} | {way: bare[0] / s for way, s in spent.items()} | alone
    )


def run(options):
    """Tabulate each model's throughput by each interface."""
    store, cases = every_case(options)
    cases = [case for case in cases if case.name in (options.models or [case.name])]
    with recurra_server(store.root) as (address, _), tempfile.TemporaryDirectory() as folder:
        sides = {
            f"{case.name}, {case.what}": partial(
                _shares, store, address, case, options.seconds / 3, folder
            )
            for case in cases
        }
        return {"Share of the bare rate": medians(options.rounds, sides)}


def growth(options):
    """Tabulate the time and memory of one long input, and of one ten times as long."""
    store, cases = every_case(options)
    rows = {}
    os.sched_setaffinity(0, {SERVER_CORE, CLIENT_CORE})
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for case in (case for case in cases if case.grown):
            fixed = store.root, case.name, case.decoding, case.inputs[0]
            (ms, mb), (ms10, mb10) = (
                pool.submit(cost, *fixed, case.grown(n)).result() for n in (1, 10)
            )
            rows[case.name] = {
                "ms": ms,
                "ten times, ms": ms10,
                "ratio": ms10 / ms,
                "MB": mb,
                "ten times, MB": mb10,
            }
    pin(CLIENT_CORE)
    return {"One long input": rows}
