"""The console's WebSocket, which relays the public API's frames to a stream of the gRPC client.

That client resumes by itself, so the socket carries no checkpoints and ignores `resumable`.
"""

import asyncio
from collections import deque
from contextlib import suppress

from aiohttp import WSMsgType, web

from recurra.api.model_info import ModelInfo
from recurra.client import AsyncClient, AsyncStream
from recurra.core.errors import BadInput, RecurraError
from recurra.kinds.chunks import FLUSH, Chunk, cost
from recurra.kinds.image import Image
from recurra.kinds.objects import JsonObject
from recurra.tasks.describe import with_kinds
from recurra.web import frames
from recurra.web.bodies import parse_object
from recurra.web.responses import error_object, json_bytes

_Frame = JsonObject | bytes


async def relay_stream(client: AsyncClient, request: web.Request) -> web.WebSocketResponse:
    """Serve a socket until its stream ends. An error after the handshake is its last frame."""
    socket = await frames.accept(request)
    with suppress(ConnectionError):  # the page has gone
        try:
            await _open_and_relay(client, request.match_info["name"], socket)
        except RecurraError as error:
            await _send(socket, {"error": error_object(error)})
    await socket.close()
    return socket


async def _open_and_relay(client: AsyncClient, model: str, socket: web.WebSocketResponse) -> None:
    first = await _receive(socket)
    opening = first if isinstance(first, dict) else {}
    if "checkpoint" in opening or opening.pop("cursor", None) is not None:
        raise BadInput("the console cannot resume a stream from a checkpoint; open a new one")
    config = frames.read_config(opening.pop("config", None))
    info = with_kinds(await client.model(model))
    stream = await client.open(
        info.reference, finals_only=config.finals_only, decoding=config.decoding, audio=config.audio
    )
    async with stream:
        await _send(socket, {"model": stream.model})
        await _Relay(socket, stream, info, takes_audio=config.audio is not None).run(first)


class _Relay:
    """Passes an open stream's messages one way, and its updates the other."""

    def __init__(
        self, socket: web.WebSocketResponse, stream: AsyncStream, info: ModelInfo, takes_audio: bool
    ) -> None:
        self._socket, self._stream, self._info = socket, stream, info
        self._takes_audio = takes_audio
        # The gRPC client counts input by its cost, and a socket counts it in messages.
        self._sent_cost = 0
        self._unanswered: deque[int] = deque()  # for each message, `_sent_cost` at its end
        self._message_count = 0

    async def run(self, first: _Frame) -> None:
        """Relay until the stream ends, either direction fails, or the socket closes."""
        tasks = [asyncio.create_task(work) for work in (self._read(first), self._write())]
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, frame: _Frame) -> None:
        """Pass messages on. It goes on after a `close`, so as to see a client that cancels."""
        while True:
            if frame != {}:
                await self._pass_on(frame)
            frame = await _receive(self._socket)

    async def _pass_on(self, frame: _Frame) -> None:
        chunk: Chunk | None
        if isinstance(frame, bytes):
            chunk, flush, close = frame, False, False
        else:
            chunk, flush, close = frames.read_message(frame, self._info)
        if chunk is not None:
            await self._stream.send(
                Image(chunk) if isinstance(chunk, bytes) and not self._takes_audio else chunk
            )
            self._sent_cost += cost(chunk)
        if close or flush:
            await (self._stream.close() if close else self._stream.flush())
            self._sent_cost += cost(FLUSH)
        self._unanswered.append(self._sent_cost)
        self._message_count += 1

    async def _write(self) -> None:
        async for update in self._stream:
            answered_cost = self._sent_cost - self._stream.pending
            while self._unanswered and self._unanswered[0] <= answered_cost:
                self._unanswered.popleft()
            answered = self._message_count - len(self._unanswered)
            await _send(self._socket, frames.update_frame(self._info, *update, answered))
        last = frames.update_frame(self._info, [], [], self._message_count)
        await _send(self._socket, last | {"done": True})


async def _receive(socket: web.WebSocketResponse) -> _Frame:
    """Return the next frame, or raise `ConnectionError` if the socket has closed."""
    message = await socket.receive()
    if message.type is WSMsgType.TEXT:
        return parse_object(message.data)
    if message.type is WSMsgType.BINARY:
        return bytes(message.data)
    raise ConnectionResetError


async def _send(socket: web.WebSocketResponse, frame: JsonObject) -> None:
    await socket.send_frame(json_bytes(frame), WSMsgType.TEXT)
