"""The call handler, which connects one streaming gRPC call or WebSocket to the engine."""

import asyncio
import random
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from itertools import chain
from operator import methodcaller
from typing import Any, Protocol

import grpc

from recurra.api.config import StreamConfig
from recurra.core.errors import BadInput, StreamExpired, TooLarge, Unavailable
from recurra.core.limits import MAX_CHECKPOINT_BYTES, MAX_WHOLE_CHECKPOINT_BYTES
from recurra.engine import checkpointing
from recurra.engine.streams import Checkpoint, Failure, Opened, Reply, Stream
from recurra.inference.driver import Driver, Signal
from recurra.inference.eager_writer import EagerWriter
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_progress


class Connection(Protocol):
    """A handler's client: a gRPC call's context, or a WebSocket."""

    def read(self) -> Coroutine[Any, Any, Any]:
        """Wait for the next request."""

    def write(self, message: bytes, /) -> Coroutine[Any, Any, None]:
        """Send a response, and wait while the client is behind in reading."""


class CallHandler:
    """Serves one streaming call. A subclass for each RPC translates its messages.

    One task reads requests while another writes responses. Reading stops while the call has too
    much unanswered input or unsent output, so that flow control slows the sender.

    A handler that is `eager` has two short cuts. The driver writes its usual reply straight after
    the step, without waking the writing task. And while its call is the worker's only one, the step
    runs as soon as a request is read. The first saves about a tenth of a message's cost at 256
    calls, and the second halves a lone call's passes of the event loop.
    """

    response_type: Any  # the protobuf class, where the protocol has checkpoints
    serialize: Any = methodcaller("SerializeToString")  # makes a response's bytes
    farewell: Any = None  # a response that warns the client of a deliberate end to the call
    eager = False  # needs a `respond`; `_read` then needs reads that always yield to the loop

    def __init__(self, driver: Driver, context: Connection) -> None:
        if driver.draining:
            raise Unavailable("the server is shutting down")
        self.driver, self.engine, self._context = driver, driver.engine, context
        self._news, self._room = Signal(), Signal()  # they wake the writer and the reader
        self.call = self.engine.start_call(self._on_post if self.eager else self._news.set)
        self._eager_writer = EagerWriter(context.write)
        self._reader = asyncio.create_task(self._read())
        self._input_over = False
        self._wrote_recently = False  # since the last housekeeping
        self.resumable = False  # whether any of its streams has been resumable
        self._error: BaseException | None = None
        self._leaving: tuple[Iterator[Reply], str] | None = None  # last checkpoints, and why
        self._empty_since: float | None = None
        self._parts, self._parts_stream = bytearray(), 0  # a checkpoint that is arriving in parts
        # Jittered, so that calls that began together do not all reconnect together.
        age_s = self.engine.limits.max_call_age_s * random.uniform(0.8, 1.2)
        self._hand_over_at = asyncio.get_running_loop().time() + age_s

    @classmethod
    async def handle(cls, driver: Driver, context: Connection) -> None:
        """Serve a call until it ends."""
        await cls(driver, context)._serve()

    async def take(self, request: Any) -> None:
        """Pass one request on to the engine."""
        raise NotImplementedError

    def respond(self, message: Reply | Failure | Opened) -> Any:
        """Translate one of the engine's messages into a response."""
        raise NotImplementedError

    def responses(self, message: Reply | Failure | Opened) -> Iterable[Any]:
        """Translate a message into responses, of which a large checkpoint takes several."""
        if isinstance(message, Failure) or not message.checkpoints:
            return (self.respond(message),)
        whole = [c for c in message.checkpoints if len(c.data) <= MAX_WHOLE_CHECKPOINT_BYTES]
        large = [c for c in message.checkpoints if len(c.data) > MAX_WHOLE_CHECKPOINT_BYTES]
        return chain([self.respond(message._replace(checkpoints=whole))], self._in_parts(large))

    def _in_parts(self, checkpoints: Sequence[Checkpoint]) -> Iterator[Any]:
        """Yield each checkpoint as a series of `checkpoint_part` responses."""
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
        """Return the checkpoint that a stream opens with, including any parts sent ahead."""
        checkpoint = resume.checkpoint if resume else b""
        if self._parts and stream_id == self._parts_stream:
            checkpoint, self._parts = bytes(self._parts) + checkpoint, bytearray()
        return checkpoint

    @property
    def busy(self) -> bool:
        """Whether any answer is still to come."""
        return bool(self.call.streams)

    def send_heartbeat(self) -> None:
        """Show a resuming client that its server is alive, if the protocol has a way."""

    async def open(
        self,
        stream_id: int,
        reference: str,
        config: StreamConfig,
        resume: pb.Resume | None,
        checkpoint: bytes,
    ) -> Stream:
        """Open or resume a stream. A resumed one gets the model version of its checkpoint."""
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
        """Close every open stream, because no more input will come."""
        self._input_over = True
        for stream in self.call.streams.values():
            if not stream.closing:
                self.engine.close(stream)
        self._news.set()

    def fail(self, error: BaseException) -> None:
        """End the whole call with `error`."""
        self._error = error
        self._news.set()

    def leave(self, reason: str) -> None:
        """Take no more input, hand out checkpoints, and end with UNAVAILABLE."""
        if self._leaving is None:
            self._reader.cancel()
            self._leaving = self.engine.hand_over(self.call), reason
            self._news.set()

    def housekeep(self, now: float) -> None:
        """Hand over a resumable call that is too old, or send a heartbeat on a silent one."""
        if not self.resumable:
            return
        if now > self._hand_over_at and all(s.config.resumable for s in self.call.streams.values()):
            self.leave("the call is old; resume on a new one, so that replicas share the load")
        elif not (self._wrote_recently or self.call.outbox):
            self.send_heartbeat()
        self._wrote_recently = False

    def expire(self, now: float, timeout_s: float) -> None:
        """End the call if it has had no open stream for `timeout_s`."""
        if self.busy:
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = now
        elif now - self._empty_since > timeout_s:
            self.fail(StreamExpired(f"the call had no open stream for over {timeout_s:g} s"))

    def _on_post(self) -> None:
        """Have a new message in the outbox sent: by the driver, if it comes from a step."""
        if self.driver.answered is None:
            self._news.set()
        else:
            self.driver.answered.append(self)

    def write_reply(self) -> None:
        """Write a lone, plain reply at once. Anything else is left to the writing task."""
        outbox = self.call.outbox
        try:
            if (
                self._news.has_waiter()
                and len(outbox) == 1
                and type(reply := outbox[0]) is Reply
                and not (reply.closed or reply.checkpoints)
                and self._eager_writer.try_finish()
            ):
                self._eager_writer.start(self.serialize(self.respond(outbox.pop())))
                self._wrote_recently = True
                self._room.set()
            else:
                self._news.set()
        except Exception as error:
            self.fail(error)

    async def _serve(self) -> None:
        """Write the outbox to the client until the call ends, and then free its streams."""
        call, write = self.call, self._context.write
        self.driver.handlers.add(self)
        try:
            while self._error is None:
                if call.outbox:
                    responses = self.responses(self.engine.collect(call))
                    self._wrote_recently = True
                    self._room.set()
                    self.driver.schedule_step()
                    for response in responses:
                        await write(self.serialize(response))
                elif self._input_over and not self.busy:
                    return
                elif self._leaving:
                    checkpoints, reason = self._leaving
                    if self.farewell and self.resumable:
                        await write(self.serialize(self.farewell))
                    for response in chain.from_iterable(map(self.responses, checkpoints)):
                        await write(self.serialize(response))
                    raise Unavailable(reason)
                else:
                    await self._news.wait()
                    await self._eager_writer.finish()
            raise self._error
        finally:
            self._reader.cancel()
            self._eager_writer.close()
            self.driver.handlers.remove(self)
            self.engine.end_call(call)

    async def _read(self) -> None:
        """Read requests and pass them on, pausing while the call has no room for input."""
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
                self.driver.schedule_step(self.eager and len(self.engine.calls) == 1)
        except Exception as error:
            self.fail(error)
