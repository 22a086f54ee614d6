"""The HTTP application of one worker, and the list of its routes."""

from functools import partial

from aiohttp import web

from recurra.core.errors import Unavailable
from recurra.inference.backend import EngineBackend
from recurra.inference.driver import Driver
from recurra.inference.http.gate import Gate
from recurra.inference.http.step import step
from recurra.web import api
from recurra.web.responses import json_response


def make_app(driver: Driver, gate: Gate) -> web.Application:
    """Build the application. `gate` admits each request, and turns errors into responses."""
    backend = EngineBackend(driver)
    app = web.Application(middlewares=[gate.middleware])
    # These routes need the token, if the service has one.
    app.add_routes(api.routes(backend))
    app.router.add_post("/v1/models/{name}/step", partial(step, driver))
    # These do not.
    public = [web.get("/v1/health", partial(_health, driver))]
    gate.public.update(app.add_routes(public))
    return app


async def _health(driver: Driver, _: web.Request) -> web.Response:
    if driver.draining:
        raise Unavailable("the server is shutting down")
    return json_response({"status": "serving"})
