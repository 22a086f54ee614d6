"""A closed-loop load generator: each stream sends its next chunk once the last is answered."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import grpc

from recurra.api.config import StreamConfig
from recurra.client.aio import AsyncClient
from recurra.client.endpoint import Endpoint
from recurra.core.errors import Unavailable
from recurra.kinds.audio import Audio, AudioFormat
from recurra.kinds.tensors import Tensors
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.wire.messages import write_config
from recurra.wire.tensors import write_tensors
from recurra.wire.tokens import INFERENCE_TOKEN

Piece = tuple[Any, bool]
"""A chunk, and whether a flush follows it."""
Exchange = Callable[[Any, bool], Awaitable[object]]
"""One simulated user: a function that sends a piece and returns once it is answered."""


@dataclass(frozen=True)
class Measured:
    """The throughput of a run, and the latency from sending a piece to its answer."""

    items_per_s: float
    p50_ms: float
    p99_ms: float
    items: int
    seconds: float


def cut(sentences: Sequence[Any], fewest: int, most: int, flush: bool) -> list[Piece]:
    """Cut sentences into pieces of a random size from `fewest` to `most` words or bytes.

    With `flush`, one follows each sentence. Without it, the sentences run together.
    """
    rng, pieces = random.Random(0), []
    if sentences and not flush:
        sentences = [type(sentences[0])(itertools.chain.from_iterable(sentences))]
    for words in sentences:
        at = 0
        while at < len(words):
            start, at = at, at + rng.randint(fewest, most)
            pieces.append((words[start:at], flush and at >= len(words)))
    return pieces


async def measure(
    exchanges: Sequence[Exchange],
    pieces: Sequence[Piece],
    seconds: float,
    on_edge: Callable[[], None] = lambda: None,
    size: Callable[[Any], int] = len,
) -> Measured:
    """Run all the exchanges at once through a warm-up, and then measure them for `seconds`.

    Each cycles through `pieces` from a different start. `on_edge` is called as the measured time
    starts and as it ends. `size` counts a piece's items.
    """
    clock, items, running = time.perf_counter, 0, True
    latencies: list[float] = []

    async def drive(exchange: Exchange, start: int) -> None:
        """Send each piece once the last is answered, and record its latency."""
        nonlocal items
        sent = clock()
        for index in itertools.count(start):
            words, flush = pieces[index % len(pieces)]
            await exchange(words, flush)
            answered = clock()
            latencies.append(answered - sent)
            sent = answered
            items += size(words)
            if not running:
                return

    starts = [len(pieces) * number // len(exchanges) for number in range(len(exchanges))]
    drivers = asyncio.gather(*map(drive, exchanges, starts))
    await asyncio.wait([drivers], timeout=min(1.0, seconds / 4))
    on_edge()
    started, items_before, latencies_before = clock(), items, len(latencies)
    await asyncio.wait([drivers], timeout=seconds)
    while len(latencies) == latencies_before and not drivers.done():
        await asyncio.wait([drivers], timeout=0.01)
    elapsed, running = clock() - started, False
    done, latencies_after = items - items_before, len(latencies)
    on_edge()
    await drivers
    ordered = sorted(latencies[latencies_before:latencies_after])
    p50, p99 = (1000 * ordered[int(len(ordered) * part)] for part in (0.5, 0.99))
    return Measured(done / elapsed, p50, p99, done, elapsed)


async def multiplexed(
    stack: AsyncExitStack,
    address: str,
    model: str,
    count: int,
    audio: AudioFormat | None = None,
    **options: Any,
) -> list[Exchange]:
    """Open `count` streams of one `AsyncClient`, which share its `Multiplex` calls."""
    client = await stack.enter_async_context(AsyncClient(address, **options))

    async def start() -> Exchange:
        stream = await client.open(model, audio=audio)

        async def exchange(words: Any, flush: bool) -> None:
            await stream.send(words)
            if flush:
                await stream.flush()
            while stream.pending:
                await stream.receive()

        return exchange

    return await asyncio.gather(*(start() for _ in range(count)))


def single_request(data: Any, flush: bool, audio: AudioFormat | None) -> tuple[str, Any]:
    """Return the name of the single-stream RPC that takes `data`, and the request to send."""
    if audio:
        return "StreamSpeech", pb.StreamSpeechRequest(audio=data, flush=flush)
    if isinstance(data, Tensors):
        write_tensors(data, (request := pb.StreamSeriesRequest(flush=flush)).tensors)
        return "StreamSeries", request
    if isinstance(data, list):
        return "StreamText", pb.StreamTextRequest(words=pb.Words(words=data), flush=flush)
    if isinstance(data, str):
        return "StreamText", pb.StreamTextRequest(text=data, flush=flush)
    return "StreamText", pb.StreamTextRequest(image=data.data, flush=flush)


async def one_call_each(
    stack: AsyncExitStack, address: str, model: str, count: int, audio: AudioFormat | None = None
) -> list[Exchange]:
    """Make `count` streams with an RPC each, on one connection. Each opens with its first chunk."""
    endpoint = Endpoint(address, None, INFERENCE_TOKEN, None)
    stack.enter_context(endpoint.translating_errors())
    stub = InferenceStub(await stack.enter_async_context(endpoint.connect_async()))

    def start() -> Exchange:
        call: Any = None

        async def exchange(data: Any, flush: bool) -> None:
            nonlocal call
            method, request = single_request(data, flush, audio)
            if call is None:
                call = getattr(stub, method)(metadata=endpoint.metadata)
                request.config.CopyFrom(write_config(model, StreamConfig(audio=audio)))
            await call.write(request)
            if await call.read() is grpc.aio.EOF:
                raise Unavailable("the server ended a stream")

        return exchange

    return [start() for _ in range(count)]


async def predicts(
    stack: AsyncExitStack, address: str, model: str, count: int, audio: AudioFormat | None = None
) -> list[Exchange]:
    """Make `count` exchanges that send each chunk as a `Predict` call."""
    client = await stack.enter_async_context(AsyncClient(address))
    return [lambda data, _: client.predict(model, Audio(data, audio) if audio else data)] * count


WAYS: dict[str, Callable[..., Awaitable[list[Exchange]]]] = {
    "multiplex": multiplexed,
    "calls": one_call_each,
    "predict": predicts,
}
"""The ways to reach a server, by the name that `recurra bench --via` takes."""
