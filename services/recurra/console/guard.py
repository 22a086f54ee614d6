"""Keeping other sites out of the console, which holds the services' tokens."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from recurra.core.errors import RecurraError
from recurra.web.origins import OriginPolicy, local_hosts
from recurra.web.responses import error_response, routing_error

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def guard(more_hosts: Collection[str]) -> Middleware:
    """Return middleware that refuses other hosts and origins, and reports our errors as JSON."""
    policy = OriginPolicy(local_hosts(more_hosts), host_option="recurra console --host")

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            policy.check(request)
            response = await handler(request)
        except RecurraError as error:
            response = error_response(error)
        except web.HTTPException as refusal:
            response = error_response(routing_error(request, refusal))
        if not response.prepared:
            response.headers.update(_HEADERS)
        return response

    return check
