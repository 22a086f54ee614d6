"""The console's application: its page, and the public API answered through the gRPC clients."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from aiohttp import web

from recurra.client import AsyncClient, Trainer
from recurra.console import jobs
from recurra.console.guard import guard
from recurra.console.relay import relay_stream
from recurra.console.series import read_series
from recurra.web import api, javascript

_PAGE = Path(__file__).with_name("page")
_FILES = {"/": _PAGE / "index.html", **{f"/{file.name}": file for file in _PAGE.iterdir()}}
_TRAINER_TIMEOUT_S = 3.0


async def _send_file(path: Path, _: web.Request) -> web.FileResponse:
    return web.FileResponse(path)


async def make_app(server: str, trainer: str, hosts: Collection[str]) -> web.Application:
    """Build the console for the two services' addresses. `hosts` are its extra host names."""
    app = web.Application(middlewares=[guard(hosts)])
    inference, training = AsyncClient(server), Trainer(trainer, timeout_s=_TRAINER_TIMEOUT_S)

    async def disconnect(_: web.Application) -> None:
        await inference.close()
        training.close()

    app.on_cleanup.append(disconnect)
    app.add_routes(
        [
            *(web.get(url, partial(_send_file, path)) for url, path in _FILES.items()),
            javascript.ROUTE,
            *api.routes(inference),
            web.get("/v1/models/{name}/stream", partial(relay_stream, inference)),
            web.post("/v1/models/{name}/series", partial(read_series, inference)),
            *jobs.routes(training, trainer),
        ]
    )
    return app
