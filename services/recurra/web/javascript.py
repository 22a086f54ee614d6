"""The route from which a page imports the JavaScript client."""

from pathlib import Path

from aiohttp import web

_FILE = Path(__file__).with_name("static") / "recurra.js"


async def _send(_: web.Request) -> web.FileResponse:
    return web.FileResponse(_FILE, headers={"Content-Type": "text/javascript; charset=utf-8"})


ROUTE = web.get("/v1/client.js", _send)
