"""The one middleware: origins, the token, the limit on open requests, errors and metrics."""

import asyncio
import logging
from time import perf_counter
from typing import TYPE_CHECKING, Any

from aiohttp import web
from aiohttp.typedefs import Handler

from recurra.core.errors import InternalError, RecurraError, ServerFull
from recurra.hosting.access import Access
from recurra.web.origins import OriginPolicy, preflight_response, share_with
from recurra.web.responses import STATUS_FOR, error_response, routing_error
from recurra.wire.status import status_of

if TYPE_CHECKING:
    from recurra.hosting.metrics import Metrics

_log = logging.getLogger(__name__)
# The metrics count errors by gRPC's codes. These are for the errors that only HTTP has.
_CODE_FOR_STATUS = {
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    405: "UNIMPLEMENTED",
    415: "INVALID_ARGUMENT",
}


class Gate:
    """Admits a worker's HTTP requests, and counts those that are open."""

    def __init__(
        self, access: Access, origins: OriginPolicy, max_requests: int, metrics: "Metrics | None"
    ) -> None:
        self.access, self._origins, self._metrics = access, origins, metrics
        self.public: set[web.AbstractRoute] = set()
        """The routes that need no token and no permit, or that check those themselves."""
        self._max_requests, self._open_requests = max_requests, 0
        self._draining = False
        self._timers: dict[web.AbstractRoute, Any] = {}

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Run a request's handler if the request is allowed, and answer any error as JSON."""
        route, origin = request.match_info.route, None
        started = perf_counter()
        self._open_requests += 1
        try:
            origin = self._origins.check(request)
            if origin and request.method == "OPTIONS":
                response: web.StreamResponse = preflight_response(request)
            else:
                if route not in self.public:
                    self._admit(request)
                response = await handler(request)
                if self._metrics and not response.prepared:
                    self._timer(route, self._metrics).observe(perf_counter() - started)
        except ConnectionError:  # the client has gone, which aiohttp expects
            raise
        except Exception as error:
            response = self._refusal(request, error)
        finally:
            self._open_requests -= 1
        if origin and not response.prepared:
            share_with(origin, response)
        if self._draining:
            response.force_close()
        return response

    async def drain(self) -> None:
        """Close each connection after its next response, and return once no request is open."""
        self._draining = True
        while self._open_requests:
            await asyncio.sleep(0.02)

    def count(self, error: RecurraError) -> None:
        """Count an error in the metrics."""
        if self._metrics:
            status = STATUS_FOR.get(type(error), 500)
            self._metrics.errors.labels(
                _CODE_FOR_STATUS.get(status) or status_of(error)[0].name
            ).inc()

    def _admit(self, request: web.Request) -> None:
        if self.access.token:
            self.access.check_authorization(request.headers.get("Authorization", ""))
        if self._open_requests > self._max_requests:
            raise ServerFull(f"the server is full: it allows {self._max_requests} calls; try later")

    def _timer(self, route: web.AbstractRoute, metrics: "Metrics") -> Any:
        """Return the histogram of a route's durations, which has its method and path as a label."""
        if (timer := self._timers.get(route)) is None:
            assert route.resource is not None
            label = f"{route.method} {route.resource.canonical}"
            timer = self._timers[route] = metrics.calls.labels(label)
        return timer

    def _refusal(self, request: web.Request, raised: Exception) -> web.Response:
        """Turn what a handler raised into a response."""
        if isinstance(raised, RecurraError):
            error = raised
        elif isinstance(raised, web.HTTPException):
            error = routing_error(request, raised)
        else:
            _log.error("a request failed", exc_info=raised)
            error = InternalError("the server failed on this request; see its log")
        self.count(error)
        response = error_response(error, message_only=request.path.startswith("/v2"))
        if isinstance(raised, web.HTTPMethodNotAllowed):
            response.headers["Allow"] = raised.headers["Allow"]
        return response
