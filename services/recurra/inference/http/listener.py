"""Listening for HTTP in one worker, and draining when it stops."""

import asyncio
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.http import HttpProcessingError

from recurra.core.errors import SetupError
from recurra.hosting import port
from recurra.hosting.access import Access
from recurra.inference.driver import Driver
from recurra.inference.http.app import make_app
from recurra.inference.http.gate import Gate
from recurra.web.origins import OriginPolicy

if TYPE_CHECKING:
    from recurra.hosting.metrics import Metrics

_GRACE_S = 7.0  # within the time that gRPC's calls get
_KEEPALIVE_S = 620.0  # longer than the usual proxies keep a connection, so that they close it first
_BACKLOG = 4096
_MALFORMED = HttpProcessingError, web.RequestPayloadError

# aiohttp logs a traceback for each malformed request, which any client can cause.
_protocol_log = logging.getLogger(__name__)
_protocol_log.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], _MALFORMED))
)


class Listener:
    """One worker's HTTP server."""

    def __init__(
        self, driver: Driver, access: Access, origins: OriginPolicy, metrics: "Metrics | None"
    ) -> None:
        self._gate = Gate(access, origins, driver.engine.limits, metrics)
        self._runner = web.AppRunner(
            make_app(driver, self._gate),
            access_log=None,
            logger=_protocol_log,
            handler_cancellation=True,  # so that the work of a client that hangs up is dropped
            keepalive_timeout=_KEEPALIVE_S,
            shutdown_timeout=0.5,
        )
        self._stopped: asyncio.Task[None] | None = None

    async def start(self, address: str) -> None:
        """Listen on `address`, which `port.claim` holds for all the workers."""
        await self._runner.setup()
        host, number = port.split(address)
        tls = self._gate.access.ssl_context()
        site = web.TCPSite(
            self._runner, host, number, ssl_context=tls, backlog=_BACKLOG, reuse_port=True
        )
        try:
            await site.start()
        except OSError as error:
            raise SetupError(f"cannot listen on {address}: {error.strerror}") from error

    def stop(self) -> asyncio.Task[None]:
        """Begin to shut down, if that has not begun, and return the task that does it."""
        self._stopped = self._stopped or asyncio.create_task(self._drain())
        return self._stopped

    async def _drain(self) -> None:
        """Take no more connections, let the open requests finish, and close the rest."""
        for site in self._runner.sites:
            await site.stop()
        # aiohttp's own shutdown stops reading at once, which would strand uploads and WebSockets.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._gate.drain(), _GRACE_S)
        await self._runner.cleanup()
