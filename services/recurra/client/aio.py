"""The asyncio client."""

import asyncio
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Coroutine, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import grpc

from recurra.api.config import StreamConfig
from recurra.api.decoding import MODELS_CHOICE, Decoding
from recurra.api.model_info import ModelInfo
from recurra.api.predictor import requests
from recurra.api.sources import END
from recurra.client import channel, fork, timeouts
from recurra.client.endpoint import QUICK_PINGS, Endpoint
from recurra.client.feed import Feed
from recurra.client.mux import TICK_S, BaseStream, Mux, choose
from recurra.client.pending_requests import Config
from recurra.client.unary import Attempts, Stubs
from recurra.core.errors import RecurraError, Unavailable
from recurra.core.limits import DEFAULT_ADDRESS
from recurra.kinds.audio import AudioFormat
from recurra.kinds.chunks import FLUSH, Arrays, Data, Sent
from recurra.kinds.results import Result, Update
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.wire.messages import read_info
from recurra.wire.tokens import INFERENCE_TOKEN

# The event loop holds tasks weakly, and these may outlive whatever started them.
_background: set[asyncio.Task[None]] = set()


def _start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    _background.add(task := asyncio.create_task(work))
    task.add_done_callback(_background.discard)
    return task


class _Call(Mux):
    """Each call is on a connection of its own, so that a balancer may send it anywhere."""

    def __init__(self, endpoint: Endpoint, resume_timeout_s: float) -> None:
        self._drafted = asyncio.Event()
        super().__init__(self._drafted.set, resume_timeout_s)
        self.orphaned = False  # set once the client is collected; the call ends with its streams
        self.task = _start(self._run(endpoint))

    async def _run(self, endpoint: Endpoint) -> None:
        try:
            while (delay_s := self.lost(await self._converse(endpoint))) is not None:
                await asyncio.sleep(delay_s)
        finally:
            self.fail(Unavailable("the client is closed"))

    async def _converse(self, endpoint: Endpoint) -> RecurraError:
        async with endpoint.connect_async() as connection:
            call = InferenceStub(connection).Multiplex(metadata=endpoint.metadata)
            helpers = [asyncio.create_task(job) for job in (self._write(call), self._watch(call))]
            try:
                while isinstance(response := await call.read(), pb.MultiplexResponse):
                    self.receive(response)
            except grpc.RpcError as error:
                return channel.translated(error, endpoint.address)
            except asyncio.CancelledError:
                if self.task.cancelling():  # otherwise it was the call alone
                    raise
            finally:
                for helper in helpers:
                    helper.cancel()
        return Unavailable(f"the call to {endpoint.address} has ended")

    async def _write(self, call: Any) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader hears why
            while True:
                if (request := self.drafts.take()) is not None:
                    await call.write(request)
                else:
                    self._drafted.clear()
                    await self._drafted.wait()

    async def _watch(self, call: Any) -> None:
        while not self.gone_quiet():
            await asyncio.sleep(TICK_S)
            if self.orphaned and not self.streams:
                break
        call.cancel()


class AsyncStream(BaseStream):
    """One live stream. Leaving its `async with` block cancels whatever is unfinished."""

    def __init__(self, mux: Mux, config: Config) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters: list[asyncio.Future[None]] = []
        self._generation = fork.generation
        super().__init__(mux, config)

    async def send(self, chunk: Sent, *, timeout_s: float | None = timeouts.SEND_TIMEOUT_S) -> None:
        """Send raw text, a list of ready words, audio or arrays. Waits while too much is unread."""
        if self._generation != fork.generation:
            raise fork.inherited_stream()
        for piece, size in self._pieces(chunk):
            while not self._try_send(piece, size):
                await self._wait_for_credit(timeout_s)

    async def flush(self) -> None:
        """End the word and the sentence, or the utterance."""
        await self.send(FLUSH)

    async def close(self) -> None:
        """End the input. The last updates are still to be read."""
        self._close()

    async def cancel(self) -> None:
        self._cancel()

    async def receive(self) -> Update | None:
        """The next update, or None once the stream has ended."""
        while not (self._updates or self._ended):
            await self._changed()
        return self._take()

    async def __aiter__(self) -> AsyncIterator[Update]:
        while update := await self.receive():
            yield update

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cancel()

    async def _wait_for_credit(self, timeout_s: float | None) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await self._changed()
        except TimeoutError:
            self._cancel(timeouts.stalled())

    def _changed(self) -> Awaitable[None]:
        if self._generation != fork.generation:
            raise fork.inherited_stream()
        self._waiters.append(waiter := self._loop.create_future())
        return waiter

    def _wake(self) -> None:
        while self._waiters:
            waiter = self._waiters.pop()
            if not waiter.done():
                waiter.set_result(None)


class AsyncClient:
    """Make it and use it within one running event loop. `timeout_s` bounds each unary call, and
    the wait for a stream to open."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout_s: float | None = None,
        resume_timeout_s: float = 30.0,
        token: str | None = None,
        ca: str | Path | None = None,
    ) -> None:
        self._endpoint = Endpoint(address, token, INFERENCE_TOKEN, ca)
        self._timeout_s, self._resume_timeout_s = timeout_s, resume_timeout_s
        self._channel = self._endpoint.connect_async(QUICK_PINGS)
        self._stubs = Stubs(self._channel)
        self._calls: list[_Call] = []
        self._generation = fork.generation
        self._finalizer = weakref.finalize(self, _orphan, self._calls, self._channel, _loop())
        self._finalizer.atexit = False

    async def models(self, *, every_version: bool = False) -> list[ModelInfo]:
        response = await self._ask("ListModels", pb.ListModelsRequest(every_version=every_version))
        return [read_info(info) for info in response.models]

    async def model(self, model: str) -> ModelInfo:
        return read_info(await self._ask("GetModel", pb.GetModelRequest(model=model)))

    async def predict(
        self, model: str, data: Data | Arrays, *, decoding: Decoding = MODELS_CHOICE
    ) -> Result:
        """The result for a text, for one sentence as a list of words, or for a recording."""
        return (await self.predict_many(model, [data], decoding=decoding))[0]

    async def predict_many(
        self, model: str, inputs: Iterable[Data | Arrays], *, decoding: Decoding = MODELS_CHOICE
    ) -> list[Result]:
        """A result for each input, in order. There is no limit on their number or size."""
        results = []
        for request in requests(inputs):
            try:
                if request.fits:
                    message = channel.predict_request(model, request.inputs, decoding)
                    results += channel.predict_results(await self._ask("Predict", message))
                else:
                    chunks, audio = request.as_stream()
                    updates = self.stream(
                        model, chunks, finals_only=True, decoding=decoding, audio=audio
                    )
                    results.append(channel.joined([update async for update in updates]))
            except RecurraError as error:
                raise request.blame(error) from None
        return results

    async def open(
        self,
        model: str,
        *,
        finals_only: bool = False,
        decoding: Decoding = MODELS_CHOICE,
        audio: AudioFormat | None = None,
    ) -> AsyncStream:
        """A new stream, once the server has admitted it. One of audio needs its format."""
        fork.check_can_connect(with_asyncio=True)
        stream = AsyncStream(
            choose(self._calls, lambda: _Call(self._endpoint, self._resume_timeout_s)),
            Config(model, StreamConfig(finals_only, decoding, audio)),
        )
        try:
            async with asyncio.timeout(self._timeout_s):
                while not stream._is_open():
                    await stream._changed()
        except TimeoutError:
            await stream.cancel()
            raise timeouts.unanswered(self._timeout_s) from None
        except asyncio.CancelledError:
            await stream.cancel()
            raise
        return stream

    async def stream(
        self,
        model: str,
        chunks: Iterable[Sent] | AsyncIterable[Sent],
        *,
        finals_only: bool = False,
        decoding: Decoding = MODELS_CHOICE,
        audio: AudioFormat | None = None,
    ) -> AsyncIterator[Update]:
        """Send `chunks` as they come, and yield the updates.

        If the caller stops early, the chunks that it has had no answer to go to the next stream
        that is given the same iterator.
        """
        async with await self.open(
            model, finals_only=finals_only, decoding=decoding, audio=audio
        ) as stream:
            feed = Feed(stream, chunks)
            del chunks  # or the source would seem to be in use when the feed stops
            _start(_send_all(stream, feed))
            try:
                while True:
                    while not (stream._updates or stream._ended):
                        await stream._changed()
                    if (update := feed.take()) is None:
                        return
                    yield update
            finally:
                feed.stop()

    async def close(self) -> None:
        self._finalizer.detach()
        if self._generation != fork.generation:
            return  # the connections are the parent's
        for call in self._calls:
            call.fail(Unavailable("the client is closed"))
            call.task.cancel()
        await asyncio.gather(*(call.task for call in self._calls), return_exceptions=True)
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ask(self, method: str, request: Any) -> Any:
        fork.check_can_connect(with_asyncio=True)
        attempts = Attempts(self._endpoint, method, request, self._timeout_s)
        while True:
            try:
                response = await attempts.start(self._stubs)
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.delay_s(failure))
                continue
            if (delay_s := attempts.delay_after_s(response)) is None:
                return response
            await asyncio.sleep(delay_s)


def _loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _orphan(
    calls: list[_Call], connection: grpc.aio.Channel, loop: asyncio.AbstractEventLoop | None
) -> None:
    """Release what a collected client held. The garbage collector runs this in any thread."""
    for call in calls:
        call.orphaned = True
    if loop and loop.is_running():
        with suppress(RuntimeError):  # the loop has just been closed
            loop.call_soon_threadsafe(lambda: _start(connection.close()))


async def _send_all(stream: AsyncStream, feed: Feed) -> None:
    chunks = feed.chunks
    try:
        while (chunk := await chunks.read_async() if chunks.is_async else chunks.read()) is not END:
            for piece, size in feed.pieces(chunk):
                while not stream._try_send(piece, size):
                    await stream._changed()
        await stream.close()
    except BaseException as error:
        feed.fail(error)
