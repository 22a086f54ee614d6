"""Joining a streaming gRPC call to the engine."""

import asyncio
import random
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from recurra.core.config import StreamConfig
from recurra.core.errors import StreamExpired, Unavailable
from recurra.engine import snapshot
from recurra.engine.streams import Failure, Opened, Reply, Stream
from recurra.hosting.handlers import Context
from recurra.inference.driver import Driver, Signal
from recurra.v1 import inference_pb2 as pb


class Link:
    """One task reads the call's requests while its handler writes its responses.

    Reading stops while the call has too much unanswered or unsent, so HTTP/2 slows the sender.
    """

    def __init__(self, driver: Driver, context: Context) -> None:
        if driver.draining:
            raise Unavailable("the server is shutting down")
        self.driver, self.engine, self._context = driver, driver.engine, context
        self._news, self._room = Signal(), Signal()
        self.call = self.engine.start_call(self._news.set)
        self._reader = asyncio.create_task(self._read())
        self._input_over = self._spoke = False
        self.resumable = False  # whether any stream has been
        self._error: BaseException | None = None
        self._leaving: tuple[Iterator[Reply], str] | None = None
        self._empty_since: float | None = None
        # Spread out, or the calls that came together would all move together.
        age_s = self.engine.limits.max_call_age_s * random.uniform(0.8, 1.2)
        self._move_at = asyncio.get_running_loop().time() + age_s

    @classmethod
    async def handle(cls, driver: Driver, context: Context) -> None:
        await cls(driver, context)._serve()

    async def take(self, request: Any) -> None:
        """Give a request to the engine."""
        raise NotImplementedError

    def respond(self, message: Reply | Failure | Opened) -> Any:
        """The response that says `message`."""
        raise NotImplementedError

    def responses(self, message: Reply | Failure | Opened) -> Sequence[Any]:
        """For a protocol that may need none, or several."""
        return (self.respond(message),)

    @property
    def busy(self) -> bool:
        """Whether any answer is still to come."""
        return bool(self.call.streams)

    def beat(self) -> None:
        """Show a resuming client that its server is alive, where the protocol has a way."""

    async def open(
        self, stream_id: int, reference: str, config: StreamConfig, resume: pb.Resume | None
    ) -> Stream:
        checkpoint = resume.checkpoint if resume else b""
        if checkpoint and "@" not in reference:
            reference = f"{reference}@{snapshot.version_in(checkpoint)}"
        model = await self.driver.model(reference)
        self.resumable |= config.resumable
        if resume is None:
            return self.engine.open(self.call, stream_id, model, config)
        return self.engine.resume(self.call, stream_id, model, config, checkpoint, resume.delivered)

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

    def leave(self, reason: str) -> None:
        """Take no more input, hand out checkpoints, and end with UNAVAILABLE."""
        if self._leaving is None:
            self._reader.cancel()
            self._leaving = self.engine.hand_over(self.call), reason
            self._news.set()

    def tend(self, now: float) -> None:
        if not self.resumable:
            return
        if now > self._move_at and all(s.config.resumable for s in self.call.streams.values()):
            self.leave("the call is old; resume on a new one, so that replicas share the load")
        elif not (self._spoke or self.call.outbox):
            self.beat()
        self._spoke = False

    def expire(self, now: float, timeout_s: float) -> None:
        """A call with no streams holds its place no longer than an idle stream would."""
        if self.busy:
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = now
        elif now - self._empty_since > timeout_s:
            self.fail(StreamExpired(f"the call had no open stream for over {timeout_s:g} s"))

    async def _serve(self) -> None:
        call, write = self.call, self._context.write
        self.driver.links.add(self)
        try:
            while self._error is None:
                if call.outbox:
                    responses, self._spoke = self.responses(self.engine.collect(call)), True
                    self._room.set()
                    self.driver.poke()
                    for response in responses:
                        await write(response.SerializeToString())
                elif self._input_over and not self.busy:
                    return
                elif self._leaving:
                    checkpoints, reason = self._leaving
                    for reply in checkpoints:
                        await write(self.respond(reply).SerializeToString())
                    raise Unavailable(reason)
                else:
                    await self._news.wait()
            raise self._error
        finally:
            self._reader.cancel()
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
