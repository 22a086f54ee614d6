"""Driving the engine from the event loop.

Batches run on the loop's own thread: handing them to another costs more than it frees.
"""

import asyncio
import os
from collections.abc import Awaitable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from recurra.api.decoding import Decoding
from recurra.catalog.catalog import Catalog
from recurra.core.limits import HEARTBEAT_S
from recurra.engine.engine import Engine
from recurra.engine.predict import Ready, predicting
from recurra.engine.streams import Model
from recurra.kinds.results import Result

if TYPE_CHECKING:
    from recurra.inference.call_handler import CallHandler

# How long nothing must arrive before the next turn: a share of the last turn's time, up to a limit.
_QUIET_SHARE = 0.05
_LONGEST_QUIET_S = 200e-6
# Live audio trickles in evenly, and a turn for two chunks costs nearly as much as one for ten.
_GATHER_S = 0.015
# gRPC hands over unary calls one by one, so each would get a turn to itself however many wait.
# While they overlap, a turn waits until none comes. Now and then a lone one waits, to find out.
_CALLS_QUIET_S, _CALLS_LONGEST_S, _CALLS_BETWEEN_PROBES = 300e-6, 0.01, 32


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
        self.handlers: set[CallHandler] = set()
        self._loop = asyncio.get_running_loop()
        self._scheduled = self._poked = self.draining = False
        self._predicting = self._until_probe = 0
        self._gathering: asyncio.TimerHandle | None = None

    async def model(self, reference: str) -> Model:
        return self.catalog.loaded(reference) or await asyncio.to_thread(
            self.catalog.get, reference
        )

    async def predict(
        self, model: Model, inputs: Sequence[Ready], decoding: Decoding
    ) -> list[Result]:
        news = Signal()
        with predicting(self.engine, model, inputs, decoding, news.set) as prediction:
            self._until_probe = 0 if self._predicting else self._until_probe - 1
            if self._until_probe < 0 and not (self._scheduled or self._gathering):
                self._scheduled, self._until_probe, now = (
                    True,
                    _CALLS_BETWEEN_PROBES,
                    perf_counter(),
                )
                times = _CALLS_QUIET_S, now + _CALLS_QUIET_S, now + _CALLS_LONGEST_S
                self._loop.call_soon(self._let_in, *times)
            self._predicting += 1
            try:
                while not prediction.collect():
                    self.schedule_step()
                    await news.wait()
            finally:
                self._predicting -= 1
        return prediction.results()

    def schedule_step(self) -> None:
        """Take a turn once the messages that have arrived are all queued."""
        self._poked = True
        if self._scheduled or not self.engine.has_work:
            return
        if self.engine.should_wait_for_batch:
            self._gathering = self._gathering or self._loop.call_later(_GATHER_S, self._turn)
        else:
            self._scheduled = True
            if self._gathering:
                self._gathering.cancel()
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._gathering = None
        self._scheduled, started = False, perf_counter()
        self.engine.step()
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
            for handler in self.handlers:
                handler.expire(self._loop.time(), timeout_s)

    async def housekeep_forever(self) -> None:
        while True:
            await asyncio.sleep(min(HEARTBEAT_S / 2, self.engine.limits.max_call_age_s / 4))
            for handler in self.handlers:
                handler.housekeep(self._loop.time())
            self.engine.drop_empty_queues()

    def drain(self) -> None:
        self.draining = True
        for handler in self.handlers:
            handler.leave("the server is shutting down")
