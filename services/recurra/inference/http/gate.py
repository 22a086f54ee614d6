"""The one middleware: origins, the token, the limit on open requests, errors and metrics."""

import asyncio
import logging
import random
from time import perf_counter
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.typedefs import Handler

from recurra.core.errors import InternalError, RecurraError, ServerFull
from recurra.core.limits import Limits
from recurra.hosting.access import Access
from recurra.web.origins import OriginPolicy, preflight_response, share_with
from recurra.web.responses import STATUS_FOR, error_response, routing_error
from recurra.wire.status import status_of

if TYPE_CHECKING:
    from recurra.hosting.metrics import Metrics

_log = logging.getLogger(__name__)
_SMALL_BYTES = 65_536  # a response of this size is written without waiting for the client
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
        self, access: Access, origins: OriginPolicy, limits: Limits, metrics: "Metrics | None"
    ) -> None:
        self.access, self._origins, self._limits, self._metrics = access, origins, limits, metrics
        self.public: set[web.AbstractRoute] = set()
        """The routes that need no token and no permit, or that check those themselves."""
        self._open_requests, self._draining = 0, False
        self._timers: dict[web.AbstractRoute, Any] = {}
        # When each connection is too old to be reused, by the task that reads it.
        self._close_at: WeakKeyDictionary[asyncio.Task[None], float] = WeakKeyDictionary()

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Count a request as open until it is answered, and close its connection if that is due."""
        self._open_requests += 1
        try:
            response = await self._answer(request, handler)
            if self._draining or self._is_old(request.task):
                response.force_close()
            if isinstance(response, web.Response) and (response.content_length or 0) > _SMALL_BYTES:
                await self._send(request, response)
            return response
        finally:
            self._open_requests -= 1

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

    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Run a request's handler if the request is allowed, and answer any error as JSON."""
        route, origin, started = request.match_info.route, None, perf_counter()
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
        if origin and not response.prepared:
            share_with(origin, response)
        return response

    async def _send(self, request: web.Request, response: web.Response) -> None:
        """Write a large response here, so that it holds its permit until the client has read it."""
        try:
            async with asyncio.timeout(self._limits.idle_timeout_s):
                await response.prepare(request)
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()

    def _is_old(self, connection: asyncio.Task[None]) -> bool:
        """Return whether a connection should end, so that its client may reach a new replica."""
        if (close_at := self._close_at.get(connection)) is None:
            age_s = self._limits.max_call_age_s * random.uniform(0.8, 1.2)
            close_at = self._close_at[connection] = perf_counter() + age_s
        return perf_counter() > close_at

    def _admit(self, request: web.Request) -> None:
        if self.access.token:
            self.access.check_authorization(request.headers.get("Authorization", ""))
        if self._open_requests > (most := self._limits.max_calls):
            raise ServerFull(f"the server is full: it allows {most} calls; try later")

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
