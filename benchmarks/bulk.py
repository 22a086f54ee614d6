"""Whole inputs through `Predict`, as a client with many of them sends them."""

import asyncio
import time
from itertools import cycle, islice

from benchmarks.rounds import run_async
from recurra.client import AsyncClient, Decoding


def bulk_rate(address, name, inputs, seconds, size=128, decoding=Decoding()):  # noqa: B008
    """Return the inputs answered a second, with four requests in flight to keep the server busy."""
    source = cycle(inputs)

    async def send(client, until):
        done = 0
        while time.perf_counter() < until:
            done += len(
                await client.predict_many(name, list(islice(source, size)), decoding=decoding)
            )
        return done

    async def run():
        async with AsyncClient(address) as client:
            await client.predict(name, inputs[0], decoding=decoding)
            started = time.perf_counter()
            done = await asyncio.gather(*(send(client, started + seconds) for _ in range(4)))
            return sum(done) / (time.perf_counter() - started)

    return run_async(run())
