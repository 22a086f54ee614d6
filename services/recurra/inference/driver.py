"""Runs the engine on the event loop, at the times that the batching policy chooses.

Batches run on the loop's own thread: handing them to another costs more than it frees.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from recurra.api.decoding import Decoding
from recurra.api.steps import StepResult
from recurra.catalog.catalog import Catalog
from recurra.core.limits import HEARTBEAT_S
from recurra.engine import batching_policy as policy
from recurra.engine.engine import Engine
from recurra.engine.predict import Ready, predicting
from recurra.engine.step_call import Key, stepping
from recurra.engine.streams import Model
from recurra.kinds.results import Result

if TYPE_CHECKING:
    from recurra.inference.call_handler import CallHandler


class Signal:
    """A self-clearing `asyncio.Event` for one waiter, at a third of the cost."""

    __slots__ = ("_loop", "_waiter")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> Awaitable[None]:
        """Return a future that the next `set` completes. Earlier calls to `set` do not count."""
        self._waiter = self._loop.create_future()
        return self._waiter

    def has_waiter(self) -> bool:
        """Return whether a waiter is still to be woken."""
        return self._waiter is not None and not self._waiter.done()

    def set(self) -> None:
        """Wake the waiter, if there is one."""
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class Driver:
    """Owns a worker's engine: schedules its steps, and looks after the open streaming calls."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.engine = Engine(catalog.limits)
        self.handlers: set[CallHandler] = set()
        self.answered: list[CallHandler] | None = None  # during a step, its eager handlers
        self._loop = asyncio.get_running_loop()
        self.draining = False
        self._step_scheduled = False
        self._audio_timer: asyncio.TimerHandle | None = None  # a step that is delayed for audio
        self._request_arrived = False  # since `_step_when_quiet` last looked
        self._predicts_in_flight = self._calls_until_probe = 0

    async def model(self, reference: str) -> Model:
        """Return the model for `NAME` or `NAME@VERSION`, loading it on another thread if needed."""
        return self.catalog.loaded(reference) or await asyncio.to_thread(
            self.catalog.get, reference
        )

    async def predict(
        self, model: Model, inputs: Sequence[Ready], decoding: Decoding
    ) -> list[Result]:
        """Run whole inputs through the engine, batched with all other work."""
        replied = Signal()
        with predicting(self.engine, model, inputs, decoding, replied.set) as prediction:
            await self._run_unary(prediction.collect, replied)
        return prediction.results()

    async def step_keys(
        self, keys: Sequence[Key | StepResult], decoding: Decoding
    ) -> list[StepResult]:
        """Run the keys of a `Step` request through the engine, batched with all other work."""
        replied = Signal()
        with stepping(self.engine, keys, decoding, replied.set) as steps:
            await self._run_unary(steps.collect, replied)
        return steps.results()

    async def _run_unary(self, collect: Callable[[], bool], replied: Signal) -> None:
        """Schedule engine steps for a unary call until `collect` says that it is answered."""
        step_pending = self._step_scheduled or self._audio_timer is not None
        waits, self._calls_until_probe = policy.on_predict_call(
            self._calls_until_probe, self._predicts_in_flight, step_pending
        )
        if waits:
            self._step_after(policy.wait_for_predict_calls(perf_counter()))
        self._predicts_in_flight += 1
        try:
            while not collect():
                self.schedule_step()
                await replied.wait()
        finally:
            self._predicts_in_flight -= 1

    def schedule_step(self, at_once: bool = False) -> None:
        """Arrange an engine step for when the requests that have arrived are all queued.

        With `at_once`, no other request can have arrived, and the step may run within this call.
        """
        self._request_arrived = True
        if self._step_scheduled or not self.engine.has_work:
            return
        if not policy.should_gather_audio(self.engine.backlog()):
            self._step_scheduled = True
            if self._audio_timer:
                self._audio_timer.cancel()
            if at_once:
                self._step()
            else:
                self._loop.call_soon(self._step)
        elif not self._audio_timer:
            self._audio_timer = self._loop.call_later(policy.AUDIO_GATHER_S, self._step)

    def _step(self) -> None:
        """Run one engine step, and schedule the next if work remains."""
        self._audio_timer, self._step_scheduled, started = None, False, perf_counter()
        answered: list[CallHandler] = []
        self.answered = answered
        try:
            self.engine.step()
        finally:
            self.answered = None
            for handler in answered:
                handler.write_reply()
        if self.engine.has_work:
            now = perf_counter()
            self._step_after(policy.wait_between_steps(now - started, now))

    def _step_after(self, wait: policy.QuietWait) -> None:
        self._step_scheduled = True
        self._loop.call_soon(self._step_when_quiet, wait)

    def _step_when_quiet(self, wait: policy.QuietWait) -> None:
        """Keep the event loop and gRPC's threads running until `wait` is over, and then step.

        This polls, because the waits are shorter than the loop's timers can measure.
        """
        os.sched_yield()
        now = perf_counter()
        if self._request_arrived:
            self._request_arrived, wait = False, wait.after_arrival(now)
        if wait.is_over(now):
            self._loop.call_soon(self._step)
        else:
            self._loop.call_soon(self._step_when_quiet, wait)

    async def expire_forever(self) -> None:
        """Periodically end the streams and calls that have passed the idle timeout."""
        timeout_s = self.engine.limits.idle_timeout_s
        while True:
            await asyncio.sleep(timeout_s / 8)
            self.engine.expire()
            for handler in self.handlers:
                handler.expire(self._loop.time(), timeout_s)

    async def housekeep_forever(self) -> None:
        """Periodically send heartbeats, end calls that are too old, and drop empty queues."""
        while True:
            await asyncio.sleep(min(HEARTBEAT_S / 2, self.engine.limits.max_call_age_s / 4))
            for handler in self.handlers:
                handler.housekeep(self._loop.time())
            self.engine.drop_empty_queues()

    def drain(self) -> None:
        """Refuse new streaming calls, and have the open ones hand over their streams and end."""
        self.draining = True
        for handler in self.handlers:
            handler.leave("the server is shutting down")
