"""Many streams of speech through an imported Silero VAD, while their replica is killed."""

import asyncio

import numpy as np

from benchmarks.peers import silero_wrapper
from benchmarks.peers.silero_wrapper import CHUNK
from recurra.client import AsyncClient


def cut(samples, streams, chunks):
    """Cut the samples into [streams, chunks, 512], with each stream starting at another offset."""
    starts = np.linspace(0, len(samples) - chunks * CHUNK, streams).astype(int)
    return np.stack([samples[at : at + chunks * CHUNK].reshape(chunks, CHUNK) for at in starts])


async def largest_gap(address, audio, halfway):
    """Return the largest difference between the served probabilities and those of Silero's wrapper.

    `halfway` is called once, while the streams are under way.
    """
    model = silero_wrapper.wrapper()
    wanted = np.array([silero_wrapper.probabilities(model, chunks) for chunks in audio])
    assert (wanted > 0.9).mean() > 0.1 < (wanted < 0.1).mean(), "it should hear speech and pauses"
    reached = asyncio.Event()

    async def listen(client, chunks):
        got = []
        async with await client.open("vad") as stream:
            for chunk in chunks:
                await stream.send({"input": chunk})
                while stream.pending:
                    got += [one.arrays()["output"].item() for one in (await stream.receive()).final]
                if len(got) == len(chunks) * 2 // 3:
                    reached.set()
        return got

    async with AsyncClient(address) as client:
        everyone = asyncio.gather(*(listen(client, chunks) for chunks in audio))
        await reached.wait()
        await asyncio.to_thread(halfway)
        return float(np.abs(np.array(await everyone) - wanted).max())
