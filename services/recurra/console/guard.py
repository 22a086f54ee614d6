"""Keeping other sites out. The console holds the services' tokens, and a browser would let any page
reach it: by a form, by a WebSocket, or by pointing a name of its own at this address."""

from collections.abc import Collection
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from recurra.core.errors import RecurraError, Unavailable

_LOOPBACK = frozenset({"localhost", "127.0.0.1", "[::1]"})
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def guard(more_hosts: Collection[str]) -> Any:
    """Return middleware that refuses other hosts and origins, and reports our errors as JSON."""
    hosts = _LOOPBACK | {host.lower() for host in more_hosts}

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        host, origin = request.headers.get("Host", "").lower(), request.headers.get("Origin")
        name, _, port = host.rpartition(":")
        if (name if port.isdecimal() else host) not in hosts:
            raise web.HTTPForbidden(text="unknown Host; name it with recurra console --host")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise web.HTTPForbidden(text="the request comes from another site")
        try:
            response = await handler(request)
        except RecurraError as error:
            status = 502 if isinstance(error, Unavailable) else 400
            response = web.json_response({"error": str(error)}, status=status)
        if not response.prepared:
            response.headers.update(_HEADERS)
        return response

    return check
