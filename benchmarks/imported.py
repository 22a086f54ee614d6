"""Imported models: Silero VAD against its own wrapper, and Triton's protocol against Triton."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import psutil
import soundfile
import soxr
from onnx import helper, numpy_helper

from benchmarks import silero_streams
from benchmarks.peers import silero_wrapper, triton
from benchmarks.processes import CLIENT_CORE, SERVER_CORE, pin, recurra_server
from benchmarks.rounds import medians, run_async
from benchmarks.streams import measure
from recurra.client import AsyncClient

_STREAMS = 500
_WORDS, _EMBEDDING, _HIDDEN, _LAYERS, _LABELS = 20_000, 128, 256, 2, 17
_NAME = "plain"


def import_file(file, name, store, *flags):
    """Import an ONNX file or a model folder into the store with `recurra import`."""
    command = [sys.executable, "-m", "recurra.cli", "import", file, "--name", name, *flags]
    subprocess.run([*command, "--models", store], check=True, stdout=sys.stderr)


def silero(options):
    """Time Silero VAD in Recurra and in its own wrapper, and compare their outputs.

    The audio is AN4's speech, which `make bench` unpacks.
    """
    files = sorted((options.speech / "wav").rglob("*.flac"))[:200]
    samples = np.concatenate(
        [
            soxr.resample(*soundfile.read(file, dtype="float32"), silero_wrapper.RATE)
            for file in files
        ]
    )
    audio, model = silero_streams.cut(samples, _STREAMS, 60), silero_wrapper.wrapper()

    def own():
        pin(SERVER_CORE)
        started, streams = time.perf_counter(), audio[:300]
        for chunks in streams:
            silero_wrapper.probabilities(model, chunks)
        each_s = (time.perf_counter() - started) / streams[..., 0].size
        pin(CLIENT_CORE)
        return {"items_per_s": 1 / each_s, "cpu_us": 1e6 * each_s}

    async def connect(stack):
        client = await stack.enter_async_context(AsyncClient(address))

        async def start():
            stream = await client.open("vad")

            async def exchange(chunks, _):
                await stream.send(chunks[0])
                while stream.pending:
                    await stream.receive()

            return exchange

        return [await start() for _ in range(_STREAMS)]

    def replace():
        psutil.Process(pid).kill()
        time.sleep(0.2)
        stack.enter_context(recurra_server(store, listen=address))

    with tempfile.TemporaryDirectory() as store, ExitStack() as stack:
        import_file(silero_wrapper.MODEL, "vad", store, *silero_wrapper.FLAGS)
        address, pid = stack.enter_context(recurra_server(store))
        pieces = [([{"input": chunk}], False) for chunks in audio for chunk in chunks]
        ours = partial(measure, connect, pid, pieces, options.seconds)
        rows = medians(options.rounds, {"Its own wrapper": own, "Recurra, client": ours})
        gap = run_async(silero_streams.largest_gap(address, audio, replace))
    rows["Recurra, client"]["largest gap across a kill, millionths"] = 1e6 * gap
    return {f"Silero VAD, {_STREAMS} streams": rows}


def _plain_model():
    """Return the reference network as any exporter would write it, with inputs `ids`, `h` and
    `c`."""
    rng = np.random.default_rng(0)
    shapes = {"table": (_WORDS, _EMBEDDING), "head": (_HIDDEN, _LABELS)}
    node = helper.make_node
    nodes = [node("Transpose", ["ids"], ["major"]), node("Gather", ["table", "major"], ["x0"])]
    nodes += [node("Split", [part], [f"{part}{n}" for n in range(_LAYERS)]) for part in "hc"]
    for n in range(_LAYERS):
        inputs = _HIDDEN if n else _EMBEDDING
        shapes |= {f"W{n}": (1, 4 * _HIDDEN, inputs), f"R{n}": (1, 4 * _HIDDEN, _HIDDEN)}
        shapes[f"B{n}"] = 1, 8 * _HIDDEN
        given = [f"x{n}", f"W{n}", f"R{n}", f"B{n}", "", f"h{n}", f"c{n}"]
        nodes.append(node("LSTM", given, [f"y{n}", f"hn{n}", f"cn{n}"], hidden_size=_HIDDEN))
        nodes.append(node("Squeeze", [f"y{n}", "one"], [f"x{n + 1}"]))
    nodes.append(node("MatMul", [f"x{_LAYERS}", "head"], ["scores"]))
    nodes.append(node("Transpose", ["scores"], ["logits"], perm=[1, 0, 2]))
    nodes += [
        node("Concat", [f"{p}{n}" for n in range(_LAYERS)], [p], axis=0) for p in ("hn", "cn")
    ]
    weights = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    value, state = (
        helper.make_tensor_value_info,
        (onnx.TensorProto.FLOAT, [_LAYERS, "batch", _HIDDEN]),
    )
    graph = helper.make_graph(
        nodes,
        _NAME,
        [
            value("ids", onnx.TensorProto.INT32, ["batch", "time"]),
            value("h", *state),
            value("c", *state),
        ],
        [
            value("logits", state[0], ["batch", "time", _LABELS]),
            value("hn", *state),
            value("cn", *state),
        ],
        [
            numpy_helper.from_array(array, name)
            for name, array in (weights | {"one": np.array([1])}).items()
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def protocol(options):
    """Serve one ONNX file from Triton and from Recurra, and load both with Triton's own tools."""
    repository = options.work / "triton-plain"
    (version := repository / _NAME / "1").mkdir(parents=True, exist_ok=True)
    onnx.save(_plain_model(), version / "model.onnx")
    shutil.copy(Path(__file__).parent / "peers/triton_onnx_model.py", version / "model.py")
    output = f'name: "logits" data_type: TYPE_FP32 dims: [-1, {_LABELS}]'
    config = triton.CONFIG.replace('name: "labels" data_type: TYPE_INT64 dims: -1', output)
    (version.parent / "config.pbtxt").write_text(config)

    rng = random.Random(0)
    cases = {
        (title, count): [rng.choices(range(_WORDS), k=rng.randint(1, most)) for _ in range(20_000)]
        for title, most in (("1 token", 1), ("1 to 15 tokens", 15))
        for count in (64, 256)
    }
    with tempfile.TemporaryDirectory() as store, ExitStack() as stack:
        import_file(version / "model.onnx", _NAME, store, "--state", "auto")
        servers = {
            "Triton": stack.enter_context(triton.server(options.peers, repository)),
            "Recurra": stack.enter_context(recurra_server(store)),
        }
        script = Path(__file__).parents[1] / "examples/triton_client.py"
        theirs, ours = (
            json.loads(subprocess.check_output([sys.executable, script, address, _NAME]))
            for address, _ in servers.values()
        )
        gap = max(np.abs(np.array(theirs[key]) - ours[key]).max() for key in theirs | ours)
        tables = {
            "One tritonclient script": {"Both": {"largest gap, millionths": 1e6 * float(gap)}}
        }
        for (title, count), chunks in cases.items():
            sides = {
                side: partial(
                    triton.perf_analyzer, options.peers, *at, chunks, count, options.seconds, _NAME
                )
                for side, at in servers.items()
            }
            tables[f"perf_analyzer, {title}, {count} sequences"] = medians(options.rounds, sides)
    return tables
