"""Joining a streaming gRPC call to the engine."""

import asyncio
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import grpc

from recurra.api.config import StreamConfig
from recurra.core.errors import BadInput, StreamExpired, TooLarge, Unavailable
from recurra.core.limits import MAX_CHECKPOINT_BYTES, MAX_WHOLE_CHECKPOINT_BYTES
from recurra.engine import checkpointing
from recurra.engine.streams import Checkpoint, Failure, Opened, Reply, Stream
from recurra.hosting.handlers import Context
from recurra.inference.driver import Driver, Signal
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_progress


class CallHandler:
    """One task reads the call's requests while its handler writes its responses.

    Reading stops while the call has too much unanswered or unsent, so HTTP/2 slows the sender.
    """

    response_type: Any  # the protobuf class, where the protocol has checkpoints
    farewell: Any = None  # a response that says that the call is about to be ended on purpose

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
        self._parts, self._parts_stream = bytearray(), 0  # a checkpoint that is arriving in parts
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

    def responses(self, message: Reply | Failure | Opened) -> Iterable[Any]:
        """The responses that say `message`, which are several if it has a large checkpoint."""
        if isinstance(message, Failure) or not message.checkpoints:
            return (self.respond(message),)
        whole = [c for c in message.checkpoints if len(c.data) <= MAX_WHOLE_CHECKPOINT_BYTES]
        large = [c for c in message.checkpoints if len(c.data) > MAX_WHOLE_CHECKPOINT_BYTES]
        return chain([self.respond(message._replace(checkpoints=whole))], self._in_parts(large))

    def _in_parts(self, checkpoints: Sequence[Checkpoint]) -> Iterator[Any]:
        for stream_id, position, data in checkpoints:
            for start in range(0, len(data), MAX_WHOLE_CHECKPOINT_BYTES):
                end, response = start + MAX_WHOLE_CHECKPOINT_BYTES, self.response_type()
                part = response.checkpoint_part
                part.stream, part.position, part.last = stream_id, position, end >= len(data)
                part.data = data[start:end]
                yield response

    def take_part(self, part: pb.CheckpointPart) -> None:
        """Hold a part of a checkpoint until its stream is opened."""
        if self._parts and part.stream != self._parts_stream:
            raise BadInput("open a stream after its checkpoint's parts, before another's are sent")
        self._parts += part.data
        self._parts_stream, self.resumable = part.stream, True
        if len(self._parts) > MAX_CHECKPOINT_BYTES:
            raise TooLarge(f"a checkpoint is over the limit of {MAX_CHECKPOINT_BYTES:,} bytes")

    def checkpoint_of(self, stream_id: int, resume: pb.Resume | None) -> bytes:
        """The checkpoint that a stream is opened with, including any parts that came ahead."""
        checkpoint = resume.checkpoint if resume else b""
        if self._parts and stream_id == self._parts_stream:
            checkpoint, self._parts = bytes(self._parts) + checkpoint, bytearray()
        return checkpoint

    @property
    def busy(self) -> bool:
        """Whether any answer is still to come."""
        return bool(self.call.streams)

    def send_heartbeat(self) -> None:
        """Show a resuming client that its server is alive, where the protocol has a way."""

    async def open(
        self,
        stream_id: int,
        reference: str,
        config: StreamConfig,
        resume: pb.Resume | None,
        checkpoint: bytes,
    ) -> Stream:
        if checkpoint and resume is None:
            raise BadInput("a checkpoint came in parts, and its stream was opened with no `Resume`")
        if checkpoint and "@" not in reference:
            reference = f"{reference}@{checkpointing.version_in(checkpoint)}"
        model = await self.driver.model(reference)
        self.resumable |= config.resumable
        if resume is None:
            return self.engine.open(self.call, stream_id, model, config)
        return self.engine.resume(
            self.call, stream_id, model, config, checkpoint, resume.delivered, read_progress(resume)
        )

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

    def housekeep(self, now: float) -> None:
        if not self.resumable:
            return
        if now > self._move_at and all(s.config.resumable for s in self.call.streams.values()):
            self.leave("the call is old; resume on a new one, so that replicas share the load")
        elif not (self._spoke or self.call.outbox):
            self.send_heartbeat()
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
        self.driver.handlers.add(self)
        try:
            while self._error is None:
                if call.outbox:
                    responses, self._spoke = self.responses(self.engine.collect(call)), True
                    self._room.set()
                    self.driver.schedule_step()
                    for response in responses:
                        await write(response.SerializeToString())
                elif self._input_over and not self.busy:
                    return
                elif self._leaving:
                    checkpoints, reason = self._leaving
                    if self.farewell and self.resumable:
                        await write(self.farewell.SerializeToString())
                    for response in chain.from_iterable(map(self.responses, checkpoints)):
                        await write(response.SerializeToString())
                    raise Unavailable(reason)
                else:
                    await self._news.wait()
            raise self._error
        finally:
            self._reader.cancel()
            self.driver.handlers.remove(self)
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
                self.driver.schedule_step()
        except Exception as error:
            self.fail(error)
