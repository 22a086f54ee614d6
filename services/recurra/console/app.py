"""What the page asks for, answered through the two clients."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from aiohttp import WSMsgType, web
from pydantic import BaseModel, ValidationError

from recurra import tasks
from recurra.api.model_info import ModelInfo
from recurra.client import AsyncClient, Audio, AudioFormat, Decoding, Image, Trainer
from recurra.console.guard import guard
from recurra.core.errors import BadInput, RecurraError
from recurra.kinds.chunks import Data, Sent
from recurra.kinds.objects import as_object, json_line, stream_objects
from recurra.kinds.signature import TASK, Signature
from recurra.tasks.imported.data import parse

_PAGE = Path(__file__).with_name("page")
_MAX_UPLOAD_BYTES = 256 * 2**20
_PATIENCE_S = 5.0


class _Opening(BaseModel):
    """A socket's first message. Text, float32 samples or an image follow, and then no text."""

    model: str
    rate: int | None = None
    decoding: dict[str, Any] = {}


class _Api:
    client: AsyncClient

    def __init__(self, server: str, trainer: str) -> None:
        self._addresses = server, trainer

    async def connected(self, _: web.Application) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            self.client = await stack.enter_async_context(AsyncClient(self._addresses[0]))
            self.trainer = stack.enter_context(Trainer(self._addresses[1], timeout_s=_PATIENCE_S))
            yield

    async def models(self, _: web.Request) -> web.Response:
        served = {info.reference for info in await self.client.models()}
        every = await self.client.models(every_version=True)
        return _json([asdict(info) | {"live": info.reference in served} for info in every])

    async def jobs(self, _: web.Request) -> web.Response:
        return _json([job._asdict() for job in await asyncio.to_thread(self.trainer.jobs)])

    async def curves(self, request: web.Request) -> web.Response:
        return _json(await asyncio.to_thread(self.trainer.curves, int(request.match_info["job"])))

    async def predict(self, request: web.Request) -> web.Response:
        """The body is a recording, a tree, or a graph or tensors as JSON."""
        info, body = await self.client.model(request.query.get("model", "")), await request.read()
        data: Data = Audio(body)
        if info.task in ("tree", "graph"):
            data = body.decode("utf-8-sig", "replace")
        elif info.task == TASK:
            ports = Signature.model_validate(info.recipe).inputs
            data = parse(body.decode(errors="replace"), {port.name: port.dtype for port in ports})
        elif "fitted" in info.recipe:
            data = parse(
                body.decode(errors="replace"), dict.fromkeys(["values", "history"], "float64")
            )
        result = await self.client.predict(info.reference, data)
        return _json(as_object(result, tasks.get(info.task).result_kind.item_type, info.labels))

    async def stream(self, request: web.Request) -> web.WebSocketResponse:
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
        try:
            opening = _Opening.model_validate_json(await socket.receive_str())
            decoding = Decoding(**opening.decoding)
        except (ValidationError, TypeError):
            raise BadInput("the first message names the model and its settings") from None
        info: ModelInfo = await self.client.model(opening.model)
        audio = None if opening.rate is None else AudioFormat(opening.rate, "float32")
        updates = self.client.stream(
            info.reference, _chunks(socket, audio is None), decoding=decoding, audio=audio
        )
        async for update in updates:
            final, guess = (stream_objects(items, info.labels) for items in update)
            await socket.send_str(json_line({"final": final, "provisional": guess}))


async def _chunks(socket: web.WebSocketResponse, images: bool) -> AsyncIterator[Sent]:
    async for message in socket:
        if message.data == "":
            return
        if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
            is_image = images and message.type is WSMsgType.BINARY
            yield Image(message.data) if is_image else message.data
    raise ConnectionError  # with no end, so nobody waits for the rest


def _json(value: object) -> web.Response:
    return web.json_response(value, dumps=json.dumps)


def _file(name: str) -> Callable[[web.Request], Any]:
    async def send(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_PAGE / name)

    return send


def make_app(server: str, trainer: str, hosts: Collection[str]) -> web.Application:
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
