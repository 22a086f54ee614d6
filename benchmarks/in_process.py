"""Many live streams on an engine in this process, with no transport."""

import time

from benchmarks.processes import CLIENT_CORE, SERVER_CORE, pin
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS
from recurra.engine.engine import Engine
from recurra.engine.streams import Failure
from recurra.kinds.chunks import as_chunk
from recurra.runtime.device import Device
from recurra.store.store import Store


def load_model(store, name, int8=True):
    """Load a model to run on one thread."""
    return Catalog(Store(store), Device(threads=1), LIMITS, int8=int8).get(name)


def cpu_seconds_of(work):
    """Call `work` on the server's core, and return the CPU time that this process spent."""
    pin(SERVER_CORE)
    started = time.process_time()
    work()
    spent = time.process_time() - started
    pin(CLIENT_CORE)
    return spent


class EngineStreams:
    """`count` open streams of one model, which advance together."""

    def __init__(self, model, count, config):
        self._engine = Engine(LIMITS)
        self._call = self._engine.start_call()
        self._streams = [
            self._engine.open(self._call, number, model, config.checked())
            for number in range(count)
        ]

    def advance(self, chunks):
        """Give each stream its chunk, run until all are answered, and return the replies."""
        engine, replies = self._engine, []
        for stream, chunk in zip(self._streams, chunks, strict=True):
            engine.feed(stream, as_chunk(chunk))
        while engine.has_work or self._call.outbox:
            engine.step()
            while self._call.outbox:
                replies.append(reply := engine.collect(self._call))
                if isinstance(reply, Failure):
                    raise reply.error
        return replies

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._engine.end_call(self._call)
