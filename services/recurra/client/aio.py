"""The asyncio client."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Iterable
from typing import Self

import grpc

from recurra.client import channel
from recurra.client.mux import BaseStream, Config, Mux, choose
from recurra.core.audio import AudioFormat
from recurra.core.chunks import FLUSH, Chunk, Data
from recurra.core.config import StreamConfig
from recurra.core.decoding import MODELS_CHOICE, Decoding
from recurra.core.errors import Unavailable
from recurra.core.limits import DEFAULT_ADDRESS
from recurra.core.predictor import requests
from recurra.core.results import ModelInfo, Result, Update
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.wire.messages import read_info


class _Call(Mux):
    """A `Multiplex` call on a connection of its own."""

    def __init__(self, address: str) -> None:
        self._drafted = asyncio.Event()
        super().__init__(self._drafted.set)
        self.connection = grpc.aio.insecure_channel(address, channel.options(address))
        self.task = asyncio.create_task(self._run(address))

    async def _run(self, address: str) -> None:
        async with self.connection:
            call = InferenceStub(self.connection).Multiplex(self._requests())
            try:
                while isinstance(response := await call.read(), pb.MultiplexResponse):
                    self.receive(response)
            except grpc.RpcError as error:
                self.fail(channel.translated(error, address))
            finally:
                self.fail(Unavailable(f"the call to {address} has ended"))

    async def _requests(self) -> AsyncIterator[pb.MultiplexRequest]:
        while self.error is None:
            request = self.next_request()
            if request is not None:
                yield request
            else:
                self._drafted.clear()
                await self._drafted.wait()


class AsyncStream(BaseStream):
    """One live stream. Leaving its `async with` block cancels whatever is unfinished."""

    def __init__(self, mux: Mux, config: Config) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters: list[asyncio.Future[None]] = []
        super().__init__(mux, config)

    async def send(self, chunk: Chunk) -> None:
        """Send raw text, a list of ready words, or audio. Waits while too much is unread."""
        for piece, size in self._pieces(chunk):
            while not self._try_send(piece, size):
                await self._changed()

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

    def _changed(self) -> Awaitable[None]:
        self._waiters.append(waiter := self._loop.create_future())
        return waiter

    def _wake(self) -> None:
        while self._waiters:
            waiter = self._waiters.pop()
            if not waiter.done():
                waiter.set_result(None)


class AsyncClient:
    """Make it and use it within one running event loop. `timeout_s` bounds each unary call."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout_s: float | None = None) -> None:
        self._address, self._timeout_s = address, timeout_s
        self._channel = grpc.aio.insecure_channel(address, channel.options(address))
        self._stub = InferenceStub(self._channel)
        self._calls: list[_Call] = []

    async def models(self) -> list[ModelInfo]:
        with channel.translating(self._address):
            response = await self._stub.ListModels(pb.ListModelsRequest(), timeout=self._timeout_s)
        return [read_info(info) for info in response.models]

    async def model(self, model: str) -> ModelInfo:
        request = pb.GetModelRequest(model=model)
        with channel.translating(self._address):
            return read_info(await self._stub.GetModel(request, timeout=self._timeout_s))

    async def predict(
        self, model: str, data: Data, *, decoding: Decoding = MODELS_CHOICE
    ) -> Result:
        """The result for a text, for one sentence as a list of words, or for a recording."""
        return (await self.predict_many(model, [data], decoding=decoding))[0]

    async def predict_many(
        self, model: str, inputs: Iterable[Data], *, decoding: Decoding = MODELS_CHOICE
    ) -> list[Result]:
        """A result for each input, in order. There is no limit on their number or size."""
        results = []
        for request in requests(inputs):
            if not request.fits:
                chunks, audio = request.as_stream()
                updates = self.stream(
                    model, chunks, finals_only=True, decoding=decoding, audio=audio
                )
                results.append(channel.joined([update async for update in updates]))
                continue
            message = channel.predict_request(model, request.inputs, decoding)
            try:
                response = await self._stub.Predict(message, timeout=self._timeout_s)
            except grpc.RpcError as error:
                raise request.blame(channel.translated(error, self._address)) from None
            results += channel.predict_results(response)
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
        stream = AsyncStream(
            choose(self._calls, lambda: _Call(self._address)),
            Config(model, StreamConfig(finals_only, decoding, audio)),
        )
        try:
            while not stream._is_open():
                await stream._changed()
        except asyncio.CancelledError:
            await stream.cancel()
            raise
        return stream

    async def stream(
        self,
        model: str,
        chunks: Iterable[Chunk] | AsyncIterable[Chunk],
        *,
        finals_only: bool = False,
        decoding: Decoding = MODELS_CHOICE,
        audio: AudioFormat | None = None,
    ) -> AsyncIterator[Update]:
        """Send `chunks` as they come, and yield the updates."""
        async with await self.open(
            model, finals_only=finals_only, decoding=decoding, audio=audio
        ) as stream:
            sender = asyncio.create_task(_send_all(stream, chunks))
            try:
                async for update in stream:
                    yield update
                await sender
            finally:
                if not sender.cancel():
                    sender.exception()  # seen: it is the stream's own error

    async def close(self) -> None:
        for call in self._calls:
            call.fail(Unavailable("the client is closed"))
            await call.connection.close()
        await asyncio.gather(*(call.task for call in self._calls), return_exceptions=True)
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _send_all(stream: AsyncStream, chunks: Iterable[Chunk] | AsyncIterable[Chunk]) -> None:
    try:
        if isinstance(chunks, AsyncIterable):
            async for chunk in chunks:
                await stream.send(chunk)
        else:
            for chunk in chunks:
                await stream.send(chunk)
    except Exception:
        await stream.cancel()
        raise
    await stream.close()
