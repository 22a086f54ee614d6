"""The server's memory with 100,000 open streams, and how soon it is ready."""

import asyncio
import shutil
import statistics
import time

import psutil
import uvloop

from benchmarks import reference
from benchmarks.processes import recurra_server
from benchmarks.tagging import STARTERS
from recurra.client import AsyncClient, Client

STREAMS = 100_000


def memory(options):
    """Measure the server's memory when empty and with `STREAMS` open streams.

    Every stream is sent a word, so that the pages of its state are really in use.
    """

    async def start(client, word):
        stream = await client.open(reference.NAME)
        await stream.send([word])
        assert (await stream.receive()).final

    async def fill(address, server):
        empty = server.memory_info().rss / 1e6
        async with AsyncClient(address) as client:
            await asyncio.gather(*(start(client, word) for word in reference.text(STREAMS)))
            return {"no streams": empty, f"{STREAMS:,} streams": server.memory_info().rss / 1e6}

    reference.publish(options.work / "models")
    with recurra_server(options.work / "models") as (address, pid):
        return {"resident MB": uvloop.run(fill(address, psutil.Process(pid)))}


def start_up(options):
    """Measure the time from starting a server to its first answer."""
    store = options.work / "en-pos-alone"
    shutil.rmtree(store, ignore_errors=True)
    shutil.copytree(STARTERS / "en-pos", store / "en-pos")

    def once():
        started = time.perf_counter()
        with recurra_server(store) as (address, _), Client(address) as client:
            client.predict("en-pos", "Ready.")
            return time.perf_counter() - started

    return {"en-pos": {"seconds to the first answer": statistics.median(once() for _ in range(5))}}
