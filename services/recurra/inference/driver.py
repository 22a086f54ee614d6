"""Driving the engine from the event loop, and joining a gRPC call to it.

Batches run on the loop's own thread: handing them to another costs more than it frees.
"""

import asyncio
import os
from collections.abc import Awaitable
from time import perf_counter
from typing import Any

import grpc

from recurra.catalog.catalog import Catalog
from recurra.core.errors import StreamExpired, Unavailable
from recurra.engine.engine import Engine
from recurra.engine.streams import Failure, Model, Opened, Reply

Context = grpc.aio.ServicerContext[Any, Any]

# How long nothing must arrive before the next turn: a share of the last turn's time, up to a limit.
_QUIET_SHARE = 0.05
_LONGEST_QUIET_S = 200e-6
# Live audio trickles in evenly, and a turn for two chunks costs nearly as much as one for ten.
_GATHER_S = 0.015


class Signal:
    """`asyncio.Event` for one waiter, which clears itself. It costs a third as much."""

    __slots__ = ("_loop", "_waiter")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> Awaitable[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def set(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class Driver:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.engine = Engine(catalog.limits)
        self.links: set[Link] = set()
        self._loop = asyncio.get_running_loop()
        self._scheduled = self._poked = False
        self._gathering: asyncio.TimerHandle | None = None

    async def model(self, reference: str) -> Model:
        return self.catalog.loaded(reference) or await asyncio.to_thread(
            self.catalog.get, reference
        )

    def poke(self) -> None:
        """Take a turn once the messages that have arrived are all queued."""
        self._poked = True
        if self._scheduled or not self.engine.has_work:
            return
        if self.engine.worth_waiting:
            self._gathering = self._gathering or self._loop.call_later(_GATHER_S, self._turn)
        else:
            self._scheduled = True
            if self._gathering:
                self._gathering.cancel()
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._gathering = None
        self._scheduled, started = False, perf_counter()
        self.engine.turn()
        if self.engine.has_work:
            self._scheduled, now = True, perf_counter()
            quiet_s = min((now - started) * _QUIET_SHARE, _LONGEST_QUIET_S)
            self._loop.call_soon(self._let_in, quiet_s, now + quiet_s, 2 * now - started)

    def _let_in(self, quiet_s: float, quiet_at: float, deadline: float) -> None:
        """Between turns, keep the loop spinning until nothing more arrives.

        A new call needs several passes of the loop and of gRPC's threads. At a turn a pass, calls
        would queue up outside the engine while it ran small batches.
        """
        os.sched_yield()
        now = perf_counter()
        if self._poked:
            self._poked, quiet_at = False, now + quiet_s
        if now < min(quiet_at, deadline):
            self._loop.call_soon(self._let_in, quiet_s, quiet_at, deadline)
        else:
            self._loop.call_soon(self._turn)

    async def expire_forever(self) -> None:
        timeout_s = self.engine.limits.idle_timeout_s
        while True:
            await asyncio.sleep(timeout_s / 8)
            self.engine.expire()
            for link in self.links:
                link.expire(self._loop.time(), timeout_s)

    def shut_down(self) -> None:
        for link in self.links:
            link.fail(Unavailable("the server is shutting down"))


class Link:
    """A streaming call: one task reads its requests while its handler writes its responses.

    Reading stops while the call has too much unanswered or unsent, so HTTP/2 slows the sender.
    """

    def __init__(self, driver: Driver, context: Context) -> None:
        self.driver, self.engine, self._context = driver, driver.engine, context
        self._news, self._room = Signal(), Signal()
        self.call = self.engine.start_call(self._news.set)
        self._input_over = False
        self._error: BaseException | None = None
        self._empty_since: float | None = None

    async def take(self, request: Any) -> None:
        """Give a request to the engine."""
        raise NotImplementedError

    def respond(self, message: Reply | Failure | Opened) -> Any:
        """The response that says `message`."""
        raise NotImplementedError

    def stop_reading(self) -> None:
        """No more input will come, so every open stream closes."""
        self._input_over = True
        for stream in self.call.streams.values():
            if not stream.closing:
                self.engine.close(stream)
        self._news.set()

    def fail(self, error: BaseException) -> None:
        self._error = error
        self._news.set()

    def expire(self, now: float, timeout_s: float) -> None:
        """A call with no streams holds its place no longer than an idle stream would."""
        if self.call.streams:
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = now
        elif now - self._empty_since > timeout_s:
            self.fail(StreamExpired(f"the call had no open stream for over {timeout_s:g} s"))

    async def serve(self) -> None:
        call, write = self.call, self._context.write
        reader = asyncio.create_task(self._read())
        self.driver.links.add(self)
        try:
            while self._error is None:
                if call.outbox:
                    response = self.respond(self.engine.collect(call))
                    self._room.set()
                    self.driver.poke()
                    await write(response.SerializeToString())
                elif self._input_over and not call.streams:
                    return
                else:
                    await self._news.wait()
            raise self._error
        finally:
            reader.cancel()
            self.driver.links.remove(self)
            self.engine.end_call(call)

    async def _read(self) -> None:
        try:
            while not self._input_over:
                while not self.call.wants_input:
                    await self._room.wait()
                request = await self._context.read()
                self._empty_since = None
                if request is grpc.aio.EOF:
                    self.stop_reading()
                else:
                    await self.take(request)
                self.driver.poke()
        except Exception as error:
            self.fail(error)
