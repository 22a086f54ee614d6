"""Half an hour of mixed load and mishaps. `make soak` runs it, and SOAK_MINUTES changes its length."""

import asyncio
import json
import os
import random
import shutil
import statistics
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress

import grpc
import numpy as np
import pytest
import soundfile

from fixtures.environment import ROOT
from fixtures.images import image_bytes, picture
from fixtures.large_state import survive_a_kill
from fixtures.onnx_models import total_chunk
from fixtures.processes import Server
from fixtures.results import finals, join_passages
from fixtures.series import measurements
from fixtures.structures import random_graph, random_tree
from fixtures.text import labelled_texts
from recurra.catalog.local import Local
from recurra.client import AsyncClient, AudioFormat, Image, Tensors
from recurra.store.store import Store
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", 30))
WARM_UP_S, KILL_EVERY_S, RELOAD_EVERY_S = SECONDS / 6, SECONDS / 15, 10
CLIENTS, STREAMS = 12, 240
METHODS = "Predict", "StreamText", "StreamSpeech", "StreamSeries", "Multiplex"


def scripts(rng):
    """By model: a few streams' chunks, and any audio format."""

    def cut(data, size):
        return [data[at : at + size] for at in range(0, len(data), size)]

    def text(seed):
        return cut(" ".join(line for line, _ in labelled_texts(6, seed)), 9)

    samples, rate = soundfile.read(ROOT / "examples/spoken.flac", dtype="int16")
    makers = {
        **dict.fromkeys(["en-pos", "en-pos-live", "en-zh", "classify-step", "generate"], text),
        "en-speech": lambda seed: cut(samples[100 * seed : 3 * rate].tobytes(), rate // 5),
        **dict.fromkeys(
            ["forecast", "forecast-adapt", "classify_series"],
            lambda seed: [Tensors.of({"values": np.array(row)}) for row in measurements(300, seed)],
        ),
        "imported": lambda seed: [total_chunk(seed, step) for step in range(100)],
        "tree": lambda _: cut(random_tree(rng), 40),
        "graph": lambda _: cut(json.dumps(random_graph(rng)), 100),
        "caption": lambda seed: list(map(Image, cut(image_bytes(picture("red", seed)), 500))),
    }
    for name, make in makers.items():
        for seed in range(4):
            yield name, make(seed), AudioFormat(rate) if name == "en-speech" else None


class Soak:
    def __init__(self, store, server):
        self.store, self.server, self.rng, self.counts = store, server, random.Random(0), Counter()
        local = Local(store.root)
        self.scripts = [
            (name, chunks, audio, join_passages(finals(local.stream(name, chunks, audio=audio))))
            for name, chunks, audio in scripts(self.rng)
        ]
        self.steady, self.memory = self.workers()[0], []

    def workers(self):
        children = self.server.process.children()
        return sorted(
            (c for c in children if "spawn_main" in str(c.cmdline())), key=lambda c: c.create_time()
        )

    async def stream(self, client):
        name, chunks, audio, wanted = self.rng.choice(self.scripts)
        cancel_at = self.rng.randrange(10 * len(chunks))

        async def paced():
            for number, one in enumerate(chunks):
                if number == cancel_at:
                    raise InterruptedError
                yield one
                await asyncio.sleep(self.rng.uniform(0, 0.2))

        try:
            got = [
                item
                async for update in client.stream(name, paced(), audio=audio)
                for item in update.final
            ]
        except InterruptedError:
            self.counts["streams cancelled"] += 1
            return
        assert join_passages(got) == wanted, name
        self.counts["streams checked"] += 1

    async def predict(self, client):
        name, chunks, _, wanted = self.rng.choice(
            [s for s in self.scripts if isinstance(s[1][0], str)]
        )
        assert [r.items for r in await client.predict_many(name, ["".join(chunks)] * 4)] == [
            wanted
        ] * 4
        self.counts["Predict calls checked"] += 1
        await asyncio.sleep(1)

    def channel(self):
        return grpc.aio.insecure_channel(
            self.server.address,
            [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)],
        )

    async def never_read(self):
        async with self.channel() as channel:
            call = InferenceStub(channel).StreamText()
            with suppress(TimeoutError, grpc.RpcError, asyncio.InvalidStateError):
                async with asyncio.timeout(20):
                    await call.write(pb.StreamTextRequest(config={"model": "en-pos-live"}))
                    while True:
                        await call.write(pb.StreamTextRequest(text="Nobody reads this. " * 50))
        self.counts["clients that never read"] += 1

    async def malformed(self):
        async with self.channel() as channel:
            for method in METHODS:
                call = channel.stream_stream(f"/recurra.v1.Inference/{method}")
                with pytest.raises(grpc.RpcError) as caught:
                    await call(iter([b"\x07" + self.rng.randbytes(self.rng.randrange(200))])).read()
                assert caught.value.code().name in ("INVALID_ARGUMENT", "UNAVAILABLE")
                self.counts["malformed messages"] += 1
        await asyncio.sleep(0.5)

    async def reload(self):
        await asyncio.sleep(RELOAD_EVERY_S)
        name = self.rng.choice(self.scripts)[0]
        await asyncio.to_thread(self.store.publish, name, self.store.read(name, 1))
        self.counts["new versions"] += 1

    async def kill(self):
        await asyncio.sleep(KILL_EVERY_S)
        (victim,) = set(self.workers()) - {self.steady}
        victim.kill()
        await asyncio.sleep(5)
        assert victim not in self.workers() and len(self.workers()) == 2
        self.counts["workers killed and replaced"] += 1

    async def weigh(self):
        await asyncio.sleep(1)
        self.memory.append((time.monotonic(), self.steady.memory_info().rss / 1e6))


@pytest.mark.timeout(SECONDS + 600)
async def test_nothing_is_lost_or_changed_and_memory_stays_level(tmp_path):
    for folder in (ROOT / "models", ROOT / "tests/formats/1"):
        shutil.copytree(folder, tmp_path / "models", dirs_exist_ok=True)
    store, options = (
        Store(tmp_path / "models"),
        ["--workers", 2, "--unload-after-s", 5, "--max-call-age-s", 60],
    )
    with Server(store.root, *options) as server:
        soak, started = Soak(store, server), time.monotonic()

        async def repeat(work, *given):
            while time.monotonic() < started + SECONDS:
                await work(*given)

        async with AsyncExitStack() as stack, asyncio.TaskGroup() as group:
            clients = [
                await stack.enter_async_context(AsyncClient(server.address)) for _ in range(CLIENTS)
            ]
            works = [(soak.stream, clients[n % CLIENTS]) for n in range(STREAMS)]
            works += [(soak.predict, client) for client in clients]
            works += [
                (one,)
                for one in (soak.never_read, soak.malformed, soak.reload, soak.kill, soak.weigh)
            ]
            for work in works:
                group.create_task(repeat(*work))
        assert "traceback" not in server.log().lower()

    spans = [(WARM_UP_S * n, WARM_UP_S * (n + 1)) for n in range(6)]
    sizes = [
        statistics.median(mb for at, mb in soak.memory if a < at - started <= b) for a, b in spans
    ]
    print(
        dict(soak.counts), "; the steady worker's MB in each sixth:", [round(mb, 1) for mb in sizes]
    )
    assert sizes[-1] < 1.05 * sizes[1]


@pytest.mark.timeout(600)
def test_megabytes_of_state_survive_a_kill_after_ten_thousand_chunks(tmp_path):
    survive_a_kill(tmp_path, 10_000)
