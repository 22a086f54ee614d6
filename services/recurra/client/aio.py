"""The asyncio client: tasks and futures around the shared `BaseClient`."""

import asyncio
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, Self

import grpc

from recurra.api.config import StreamConfig
from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.api.model_info import ModelInfo
from recurra.api.steps import StepInput, StepResult
from recurra.client import fork
from recurra.client.base import BaseClient, BaseStream
from recurra.client.endpoint import QUICK_PINGS, Endpoint
from recurra.client.mux import TICK_S, Mux
from recurra.client.stream_state import SEND_TIMEOUT_S, StreamState
from recurra.client.unary import UnaryCaller
from recurra.core.errors import RecurraError, Unavailable
from recurra.kinds.audio import AudioFormat
from recurra.kinds.chunks import FLUSH, Arrays, Data, Sent
from recurra.kinds.results import Result, Update
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub

# The event loop holds tasks weakly, and these may outlive whatever started them.
_background: set[asyncio.Task[None]] = set()


def _start_task(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task that is kept alive until it finishes."""
    _background.add(task := asyncio.create_task(work))
    task.add_done_callback(_background.discard)
    return task


class _Call(Mux):
    """A `Multiplex` call run by three tasks: a reader, a writer and a watchdog."""

    def __init__(self, endpoint: Endpoint, resume_timeout_s: float) -> None:
        self._queued = asyncio.Event()
        super().__init__(self._queued.set, resume_timeout_s)
        self.reader = _start_task(self._stay_connected(endpoint))

    async def _stay_connected(self, endpoint: Endpoint) -> None:
        """Make one call after another, until the streams are over or cannot resume."""
        try:
            while (delay_s := self.call_lost(await self._run_call(endpoint))) is not None:
                await asyncio.sleep(delay_s)
        finally:
            self.close()

    async def _run_call(self, endpoint: Endpoint) -> RecurraError:
        """Connect, read responses until the call ends, and return why it ended."""
        async with endpoint.connect_async() as channel:
            rpc = InferenceStub(channel).Multiplex(metadata=endpoint.metadata)
            helpers = [asyncio.create_task(job) for job in (self._write(rpc), self._watchdog(rpc))]
            try:
                while isinstance(response := await rpc.read(), pb.MultiplexResponse):
                    self.receive(response)
            except grpc.RpcError as error:
                return endpoint.error_of(error)
            except asyncio.CancelledError:
                if self.reader.cancelling():  # otherwise only the RPC was cancelled
                    raise
            finally:
                for helper in helpers:
                    helper.cancel()
        return Unavailable(f"the call to {endpoint.address} has ended")

    async def _write(self, rpc: Any) -> None:
        """Write requests as they are queued."""
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader reports the error
            while True:
                if (request := self.requests.take()) is not None:
                    await rpc.write(request)
                else:
                    self._queued.clear()
                    await self._queued.wait()

    async def _watchdog(self, rpc: Any) -> None:
        """Cancel the call once its server has gone silent, or nobody can use it any more."""
        while not self.tick():
            await asyncio.sleep(TICK_S)
            if self.orphaned and not self.streams:
                break
        rpc.cancel()


class _State(StreamState):
    """A stream whose waits are futures."""

    def __init__(self, call: Mux, model: str, config: StreamConfig) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters: list[asyncio.Future[bool]] = []
        super().__init__(call, model, config)

    def wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(True)

    def changed(self, timeout_s: float | None = None) -> Awaitable[bool]:
        if self.fork_generation != fork.generation:
            raise fork.inherited_stream()
        self._waiters.append(waiter := self._loop.create_future())
        return waiter if timeout_s is None else _false_after(timeout_s, waiter)


async def _false_after(timeout_s: float, waiter: Awaitable[bool]) -> bool:
    """Await `waiter`, or return False if that takes longer than `timeout_s`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            return await waiter
    return False


def _close_soon(channel: grpc.aio.Channel, loop: asyncio.AbstractEventLoop | None) -> None:
    """Close a collected client's channel. The garbage collector runs this in any thread."""
    if loop and loop.is_running():
        with suppress(RuntimeError):  # the loop has just been closed
            loop.call_soon_threadsafe(lambda: _start_task(channel.close()))


class AsyncStream(BaseStream[_State]):
    """One live stream, made by `AsyncClient.open`.

    `async for` yields its updates. Leaving its `async with` block cancels whatever is unfinished.
    """

    async def send(self, chunk: Sent, *, timeout_s: float | None = SEND_TIMEOUT_S) -> None:
        """Send a chunk, waiting while too much input is pending. See `Stream.send`."""
        state = self._state
        if rest := state.try_send(state.split(chunk)):
            await state.send(rest, timeout_s)

    async def flush(self) -> None:
        """End the current sentence, utterance, text to classify or prompt."""
        await self.send(FLUSH)

    async def close(self) -> None:
        """End the input. The last updates are still to be read."""
        self._state.close()

    async def cancel(self) -> None:
        """End the stream at once, without answers to the pending input."""
        self._state.cancel()

    async def receive(self) -> Update | None:
        """Wait for the next update and return it, or None once the stream has ended."""
        state = self._state
        while not (state.updates or state.ended):
            await state.changed()
        return state.take_update()

    async def __aiter__(self) -> AsyncIterator[Update]:
        while update := await self.receive():
            yield update

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._state.cancel()


class AsyncClient(BaseClient[_Call, _State]):
    """An asyncio client of the inference service, with the arguments and methods of `Client`.

    Make it and use it within one running event loop.
    """

    _state_type = _State

    async def models(self, *, every_version: bool = False) -> list[ModelInfo]:
        """List the live version of each served model, or with `every_version` all versions."""
        return await self._models(every_version)

    async def model(self, model: str) -> ModelInfo:
        """Describe the model that NAME or NAME@VERSION stands for."""
        return await self._model(model)

    async def predict(
        self, model: str, data: Data | Arrays, *, decoding: Decoding = DEFAULT_DECODING
    ) -> Result:
        """Run a model on one whole input: a text, a list of words, `Audio`, `Image` or arrays."""
        return (await self._predict_many(model, [data], decoding))[0]

    async def predict_many(
        self, model: str, inputs: Iterable[Data | Arrays], *, decoding: Decoding = DEFAULT_DECODING
    ) -> list[Result]:
        """Return a result for each input, in order. See `Client.predict_many`."""
        return await self._predict_many(model, inputs, decoding)

    async def step(
        self,
        model: str,
        chunk: Sent | None = None,
        state: bytes | None = None,
        *,
        flush: bool = False,
        close: bool = False,
        decoding: Decoding = DEFAULT_DECODING,
        audio: AudioFormat | None = None,
    ) -> StepResult:
        """Go on from `state` with a chunk. See `Client.step`."""
        given = StepInput(chunk, state, flush, close, audio)
        return (await self._step_many(model, [given], decoding))[0].checked()

    async def step_many(
        self, model: str, inputs: Iterable[StepInput], *, decoding: Decoding = DEFAULT_DECODING
    ) -> list[StepResult]:
        """Step any number of keys. See `Client.step_many`."""
        return await self._step_many(model, inputs, decoding)

    async def open(
        self,
        model: str,
        *,
        finals_only: bool = False,
        decoding: Decoding = DEFAULT_DECODING,
        audio: AudioFormat | None = None,
    ) -> AsyncStream:
        """Open a stream, and return it once the server has admitted it. See `Client.open`."""
        return AsyncStream(await self._open(model, StreamConfig(finals_only, decoding, audio)))

    async def stream(
        self,
        model: str,
        chunks: Iterable[Sent] | AsyncIterable[Sent],
        *,
        finals_only: bool = False,
        decoding: Decoding = DEFAULT_DECODING,
        audio: AudioFormat | None = None,
    ) -> AsyncIterator[Update]:
        """Open a stream, send `chunks` as they come, and yield the updates. See `Client.stream`."""
        config = StreamConfig(finals_only, decoding, audio)
        with await self._feed(model, chunks, config) as feed:
            del chunks  # or the source would seem to be in use when the feed stops
            while update := await feed.receive():
                yield update

    async def close(self) -> None:
        """End every open stream with `Unavailable`, and close the connections."""
        await self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _open_channel(self) -> UnaryCaller:
        channel = self._endpoint.connect_async(QUICK_PINGS)
        loop = None
        with suppress(RuntimeError):  # no event loop is running
            loop = asyncio.get_running_loop()
        self._close_when_collected = weakref.finalize(self, _close_soon, channel, loop)
        self._close_when_collected.atexit = False
        return UnaryCaller(self._endpoint, channel, lambda rpc: rpc, asyncio.sleep)

    def _start_call(self) -> _Call:
        return _Call(self._endpoint, self._resume_timeout_s)

    def _run_in_background(self, work: Coroutine[Any, Any, None]) -> None:
        _start_task(work)

    async def _disconnect(self) -> None:
        for call in self._calls:
            call.reader.cancel()
        await asyncio.gather(*(call.reader for call in self._calls), return_exceptions=True)
        self._close_when_collected.detach()
        await self._unary.channel.close()
