"""The HTTP application of one worker, and the list of its routes."""

import asyncio
from functools import cache, partial
from pathlib import Path

import yaml
from aiohttp import web

from recurra.core.errors import Unavailable
from recurra.inference.backend import EngineBackend
from recurra.inference.driver import Driver
from recurra.inference.http import open_inference
from recurra.inference.http.gate import Gate
from recurra.inference.http.step import step
from recurra.inference.http.stream import stream
from recurra.web import api, javascript, transcriptions
from recurra.web.responses import json_response


def make_app(driver: Driver, gate: Gate) -> web.Application:
    """Build the application. `gate` admits each request, and turns errors into responses."""
    backend = EngineBackend(driver)
    app = web.Application(middlewares=[gate.middleware])
    # These routes need the token, if the service has one.
    app.add_routes(api.routes(backend))
    app.add_routes(transcriptions.routes(backend))
    app.add_routes(open_inference.routes(driver))
    app.router.add_post("/v1/models/{name}/step", partial(step, driver))
    # These do not.
    public = [web.get("/v1/health", partial(_health, driver))]
    public += [web.get("/v1/openapi.json", _openapi), *open_inference.health_routes(driver)]
    gate.public.update(app.add_routes(public))
    # A browser cannot give a WebSocket a header, so that route checks the token itself.
    socket = web.get("/v1/models/{name}/stream", partial(stream, driver, gate), allow_head=False)
    gate.public.update(app.add_routes([socket, javascript.ROUTE]))
    return app


async def _openapi(_: web.Request) -> web.Response:
    return json_response(await asyncio.to_thread(_openapi_document))


@cache
def _openapi_document() -> object:
    return yaml.safe_load(Path(__file__).with_name("openapi.yaml").read_text("utf-8"))


async def _health(driver: Driver, _: web.Request) -> web.Response:
    if driver.draining:
        raise Unavailable("the server is shutting down")
    return json_response({"status": "serving"})
