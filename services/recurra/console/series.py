"""The console's route that gives a table back as a model reads it, for the page to draw."""

import asyncio

from aiohttp import web

from recurra.client import AsyncClient
from recurra.core.errors import BadInput
from recurra.kinds.tensors import TENSOR_RESULTS, Tensors
from recurra.tasks.describe import with_kinds
from recurra.web import inputs
from recurra.web.bodies import read_body
from recurra.web.responses import json_response


async def read_series(client: AsyncClient, request: web.Request) -> web.Response:
    """Answer a CSV body with each series' tensors: sorted by time, and with null for a gap."""
    info = with_kinds(await client.model(request.match_info["name"]))
    if not info.usage.columns:
        raise BadInput(f"{info.name} takes no table of time series")
    text = inputs.text_from_body(await read_body(request), request.charset)
    every = await asyncio.to_thread(inputs.inputs_from_table, text, info, {})
    objects = [TENSOR_RESULTS.as_object([one], ()) for one in every if isinstance(one, Tensors)]
    return json_response({"series": [one["values"] for one in objects]})
