"""Running Triton on the reference model, and loading it from Python or with perf_analyzer."""

import asyncio
import csv
import itertools
import json
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import onnx
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks import reference
from benchmarks.processes import CLIENT_CORE, SERVER_CORE, cpu_seconds, on_core, started
from recurra.runtime.optimize.recurrent import optimize

# The `oldest` strategy with no queue delay, and ragged batches. Sequence ids and flags are read
# from the request, which is cheaper than control tensors.
CONFIG = """
backend: "python"
max_batch_size: 256
input { name: "ids" data_type: TYPE_INT32 dims: -1 allow_ragged_batch: true }
output { name: "labels" data_type: TYPE_INT64 dims: -1 }
instance_group { count: 1 kind: KIND_CPU }
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  oldest { max_candidate_sequences: 4096 max_queue_delay_microseconds: 0 }
}
"""
_SOURCE = Path(__file__).parents[2] / "services"
_sequence_ids = itertools.count(random.SystemRandom().randrange(1 << 40, 1 << 41))


def write_repository(folder, bundle, config=CONFIG):
    """Write a model repository for any Triton whose Python has onnx and onnxruntime."""
    version = folder / reference.NAME / "1"
    version.mkdir(parents=True, exist_ok=True)
    (version.parent / "config.pbtxt").write_text(config)
    shutil.copy(Path(__file__).with_name("triton_model.py"), version / "model.py")
    shutil.copytree(_SOURCE / "recurra", version / "recurra", dirs_exist_ok=True)
    portable = onnx.load_from_string(bundle.files["step.onnx"])
    onnx.save(optimize(portable, one_step=True, int8=bundle.manifest.int8), version / "tuned.onnx")


@contextmanager
def server(peers, repository):
    """Run Triton on loopback alone, and yield its address and process id."""
    python = peers / "triton/bin/python"
    packages = peers / "triton/lib/python3.11/site-packages"
    home = packages / "pytriton/tritonserver"
    ask = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
    libpython = subprocess.check_output([python, "-c", ask], text=True).strip()
    backend = peers / "backends/python"
    shutil.copytree(home / "backends/python", backend, dirs_exist_ok=True)
    shutil.copy(home / "python_backend_stubs/3.11/triton_python_backend_stub", backend)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        **os.environ,
        "LD_LIBRARY_PATH": f"{libpython}:{packages / 'nvidia_pytriton.libs'}",
        "PATH": f"{python.parent}:{os.environ['PATH']}",  # the backend takes the first Python
        "AWS_EC2_METADATA_DISABLED": "true",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    command = on_core(
        SERVER_CORE,
        home / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={backend.parent}",
        "--backend-config=python,shm-default-byte-size=67108864",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        "--grpc-infer-allocation-pool-size=512",
        "--exit-timeout-secs=1",
        *(f"--allow-{part}=false" for part in ("http", "metrics", "sagemaker", "vertex-ai")),
    )
    log = repository.with_suffix(".log")
    with log.open("w") as out, started(command, env=environment, stdout=out, stderr=out) as process:
        while "Started GRPCInferenceService" not in log.read_text():
            if process.poll() is not None:
                raise SystemExit(f"Triton did not start; see {log}")
            time.sleep(0.1)
        yield f"127.0.0.1:{port}", process.pid


async def exchanges(stack, address, codec, count):
    """Start `count` sequences on one `ModelStreamInfer` call, and return a send function for each.

    This uses the bare stubs, which are lighter than tritonclient. Answers are matched to requests
    by sequence id.
    """
    channel = await stack.enter_async_context(grpc.aio.insecure_channel(address))
    outbox, waiting = asyncio.Queue(), {}

    async def requests():
        while True:
            yield await outbox.get()

    async def read():
        async for response in service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
            requests()
        ):
            if response.error_message:
                raise SystemExit(f"Triton: {response.error_message}")
            answer = response.infer_response
            waiting.pop(answer.id).set_result(answer.raw_output_contents[0])

    stack.callback(asyncio.create_task(read()).cancel)

    async def start(sequence):
        request = service_pb2.ModelInferRequest(model_name=reference.NAME, id=str(sequence))
        request.parameters["sequence_id"].int64_param = sequence
        tensor = request.inputs.add(name="ids", datatype="INT32", shape=[1, 1])
        request.raw_input_contents.append(b"")

        async def exchange(words, _):
            tensor.shape[1], request.raw_input_contents[0] = (
                len(words),
                codec.encode(words).tobytes(),
            )
            waiting[request.id] = answer = asyncio.get_running_loop().create_future()
            outbox.put_nowait(request)
            return await answer

        async def flagged(flag):
            request.parameters[flag].bool_param = True
            await exchange(reference.WORDS[:1], False)
            del request.parameters[flag]

        await flagged("sequence_start")
        stack.push_async_callback(flagged, "sequence_end")
        return exchange

    return await asyncio.gather(*(start(next(_sequence_ids)) for _ in range(count)))


def perf_analyzer(peers, address, pid, chunks, count, seconds, name=reference.NAME):
    """Send `chunks` of ids with NVIDIA's C++ load generator, and return throughput, latency and
    CPU.

    It can keep a server busy where Python cannot. CPU time is taken from the middle of its run.
    """
    steps = [{"ids": {"content": ids, "shape": [len(ids)]}} for ids in chunks]
    system = peers / "glibc/x86_64-conda-linux-gnu/sysroot/lib64"
    with tempfile.TemporaryDirectory() as folder:
        data, report = Path(folder, "data.json"), Path(folder, "report.csv")
        data.write_text(
            json.dumps({"data": [steps[at : at + 500] for at in range(0, len(steps), 500)]})
        )
        first = next(_sequence_ids) % (1 << 20) << 10
        command = on_core(
            CLIENT_CORE,
            system / "ld-linux-x86-64.so.2",
            "--library-path",
            f"{system}:{peers / 'glibc/lib'}:/usr/lib/x86_64-linux-gnu",
            peers / "perf_analyzer/perf_analyzer/bin/perf_analyzer",
            *("-m", name, "-u", address, "-i", "grpc", "--streaming", "--async"),
            *("--input-data", data, "--concurrency-range", count, "--max-threads", 1),
            *("--sequence-id-range", first + 1),
            *("--measurement-interval", int(seconds * 1000 / 3), "--stability-percentage", 999),
            *("-f", report),
        )
        samples = []
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                samples.append((time.monotonic(), pid and cpu_seconds(pid)))
                time.sleep(0.2)
        if process.returncode:
            raise SystemExit("perf_analyzer failed")
        (row,) = csv.DictReader(report.read_text().splitlines())
    (began, before), (ended, after) = samples[len(samples) // 3], samples[-3]
    rate = float(row["Inferences/Second"]) * sum(map(len, chunks)) / len(chunks)
    return {
        "items_per_s": rate,
        "p50_ms": float(row["p50 latency"]) / 1000,
        "p99_ms": float(row["p99 latency"]) / 1000,
        "cpu_us": pid and 1e6 * (after - before) / (ended - began) / rate,
    }
