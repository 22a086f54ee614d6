"""The console's routes for a trainer's jobs."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiohttp import web

from recurra.client import Trainer
from recurra.core.errors import TimedOut, Unavailable
from recurra.web.responses import json_response

T = TypeVar("T")


def routes(trainer: Trainer, address: str) -> list[web.RouteDef]:
    """Return the routes that list the jobs of the trainer at `address`, and give their curves."""

    async def ask(call: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(call)
        except (Unavailable, TimedOut) as error:
            raise Unavailable(
                f"no trainer answers at {address}; start one with `recurra trainer`"
            ) from error

    async def list_jobs(_: web.Request) -> web.Response:
        jobs = await ask(trainer.jobs)
        return json_response({"trainer": address, "jobs": [job._asdict() for job in jobs]})

    async def get_curves(request: web.Request) -> web.Response:
        job = int(request.match_info["job"])
        return json_response({"curves": await ask(partial(trainer.curves, job))})

    return [
        web.get("/v1/jobs", list_jobs),
        web.get(r"/v1/jobs/{job:[0-9]{1,18}}/curves", get_curves),
    ]
