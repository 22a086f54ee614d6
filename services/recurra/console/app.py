"""The console's HTTP and WebSocket API, answered through the inference and training clients."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from aiohttp import WSMsgType, web
from pydantic import BaseModel, ValidationError

from recurra.client import AsyncClient, AudioFormat, Decoding, Image, Trainer
from recurra.console.guard import guard
from recurra.core.errors import BadInput, RecurraError
from recurra.kinds.base import input_kind, result_kind
from recurra.kinds.chunks import Sent
from recurra.kinds.objects import json_line
from recurra.tasks.describe import with_kinds

_PAGE = Path(__file__).with_name("page")
_MAX_UPLOAD_BYTES = 256 * 2**20
_TRAINER_TIMEOUT_S = 5.0


class _Opening(BaseModel):
    """A WebSocket's first message. Text, float32 samples or an image follow; "" ends them."""

    model: str
    rate: int | None = None
    decoding: dict[str, Any] = {}


class _Api:
    """The handlers of the routes under `/api`."""

    client: AsyncClient

    def __init__(self, server: str, trainer: str) -> None:
        self._addresses = server, trainer

    async def connected(self, _: web.Application) -> AsyncIterator[None]:
        """Hold both clients open for the life of the application."""
        async with AsyncExitStack() as stack:
            self.client = await stack.enter_async_context(AsyncClient(self._addresses[0]))
            self.trainer = stack.enter_context(
                Trainer(self._addresses[1], timeout_s=_TRAINER_TIMEOUT_S)
            )
            yield

    async def models(self, _: web.Request) -> web.Response:
        """List every version of every model, and say which are live."""
        served = {info.reference for info in await self.client.models()}
        every = map(with_kinds, await self.client.models(every_version=True))
        return _json([asdict(info) | {"live": info.reference in served} for info in every])

    async def jobs(self, _: web.Request) -> web.Response:
        """List the trainer's jobs."""
        return _json([job._asdict() for job in await asyncio.to_thread(self.trainer.jobs)])

    async def curves(self, request: web.Request) -> web.Response:
        """Give a job's training curves."""
        return _json(await asyncio.to_thread(self.trainer.curves, int(request.match_info["job"])))

    async def predict(self, request: web.Request) -> web.Response:
        """Answer the body as one whole input of the model's kind, with JSON."""
        info = with_kinds(await self.client.model(request.query.get("model", "")))
        data = input_kind(info.input_kind).from_body(await request.read(), info.tensor_inputs)
        result = await self.client.predict(info.reference, data)
        return _json(result_kind(info.result_kind).as_object(result.items, info.labels))

    async def stream(self, request: web.Request) -> web.WebSocketResponse:
        """Run one stream over a WebSocket. An error is its last message."""
        socket = web.WebSocketResponse(heartbeat=30)
        await socket.prepare(request)
        with suppress(ConnectionError):  # the page has gone
            try:
                await self._relay(socket)
            except RecurraError as error:
                await socket.send_str(json_line({"error": str(error)}))
        await socket.close()
        return socket

    async def _relay(self, socket: web.WebSocketResponse) -> None:
        """Open the stream that the first message asks for, and send back its updates."""
        try:
            opening = _Opening.model_validate_json(await socket.receive_str())
            decoding = Decoding(**opening.decoding)
        except (ValidationError, TypeError):
            raise BadInput("the first message names the model and its settings") from None
        info = with_kinds(await self.client.model(opening.model))
        kind = result_kind(info.result_kind)
        audio = None if opening.rate is None else AudioFormat(opening.rate, "float32")
        updates = self.client.stream(
            info.reference, _chunks(socket, audio is None), decoding=decoding, audio=audio
        )
        async for update in updates:
            final = kind.stream_objects(update.final, info.labels, final=True)
            partial = kind.stream_objects(update.provisional, info.labels, final=False)
            await socket.send_str(json_line({"final": final, "provisional": partial}))


async def _chunks(socket: web.WebSocketResponse, images: bool) -> AsyncIterator[Sent]:
    """Yield a WebSocket's messages as chunks. Binary ones are pieces of `images`, or else audio."""
    async for message in socket:
        if message.data == "":
            return
        if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
            is_image = images and message.type is WSMsgType.BINARY
            yield Image(message.data) if is_image else message.data
    raise ConnectionError  # the socket closed with no end mark, so nobody waits for the rest


def _json(value: object) -> web.Response:
    return web.json_response(value, dumps=json.dumps)


def _file(name: str) -> Callable[[web.Request], Any]:
    """Return a handler that serves one file of the page."""

    async def send(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_PAGE / name)

    return send


def make_app(server: str, trainer: str, hosts: Collection[str]) -> web.Application:
    """Build the console for the two services' addresses. `hosts` are its extra host names."""
    api = _Api(server, trainer)
    app = web.Application(middlewares=[guard(hosts)], client_max_size=_MAX_UPLOAD_BYTES)
    app.cleanup_ctx.append(api.connected)
    app.add_routes(
        [
            web.get("/", _file("index.html")),
            *(web.get(f"/{file.name}", _file(file.name)) for file in _PAGE.iterdir()),
            web.get("/api/models", api.models),
            web.get("/api/jobs", api.jobs),
            web.get(r"/api/jobs/{job:[0-9]{1,18}}/curves", api.curves),
            web.post("/api/predict", api.predict),
            web.get("/api/stream", api.stream),
        ]
    )
    return app
