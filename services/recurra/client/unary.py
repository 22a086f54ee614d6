"""Unary calls to the inference service, and when they are retried.

A unary call is safe to repeat, but it may be what killed its server. So after one attempt that may
have reached a server there is one more at most. gRPC reports a failed connection and a lost one
alike, so the wait for a server is spent on health checks, which can harm nothing.
"""

import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from recurra.client.endpoint import Endpoint
from recurra.client.retry import FIRST_TIMEOUT_S, Backoff
from recurra.core.errors import RecurraError, TimedOut, Unavailable
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.wire.status import is_from_handler

_HEALTH_TIMEOUT_S = 6.0  # longer than a channel takes to give up making a connection
_NOT_SERVING = b"\x08\x02"  # a HealthCheckResponse; the base install has no stubs for it


class UnaryCaller:
    """Makes unary calls on one gRPC channel, blocking or asyncio.

    `awaitable` makes what a stub of that channel returns into something to await.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        channel: Any,
        awaitable: Callable[[Any], Awaitable[Any]],
        sleep: Callable[[float], Awaitable[None]],
    ) -> None:
        self.channel, self._endpoint = channel, endpoint
        self._awaitable, self._sleep = awaitable, sleep
        self._stub = InferenceStub(channel)
        self._check_health = channel.unary_unary("/grpc.health.v1.Health/Check")

    async def call(self, method: str, request: Any, timeout_s: float | None) -> Any:
        """Call the RPC named `method` and return its response. `timeout_s` covers every attempt."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        send, metadata = getattr(self._stub, method), self._endpoint.metadata
        backoff, lost_a_server = Backoff(FIRST_TIMEOUT_S), False
        while True:
            try:
                attempt = send(request, timeout=_seconds_left(deadline), metadata=metadata)
                return await self._awaitable(attempt)
            except grpc.RpcError as failure:
                error = self._endpoint.error_of(failure, request)
                if not isinstance(error, Unavailable):
                    raise error from None
                server_is_alive = is_from_handler(failure)
            if server_is_alive:  # it is draining, so the call did not kill it
                await self._back_off(backoff, error)
            elif lost_a_server:
                raise Unavailable(
                    f"{error}; the call has lost two servers and may be the cause, so it is not "
                    "sent again"
                )
            else:
                backoff, lost_a_server = Backoff(FIRST_TIMEOUT_S), True
                while problem := await self._health_problem(deadline):
                    await self._back_off(backoff, problem)

    async def _health_problem(self, deadline: float | None) -> Unavailable | None:
        """Make one health check. Return why no server is ready, or None if one is."""
        address, left_s = self._endpoint.address, _seconds_left(deadline)
        timeout_s = _HEALTH_TIMEOUT_S if left_s is None else min(left_s, _HEALTH_TIMEOUT_S)
        try:
            response = await self._awaitable(self._check_health(b"", timeout=timeout_s))
        except grpc.RpcError as failure:
            error = self._endpoint.error_of(failure)
            if isinstance(error, TimedOut):
                if _seconds_left(deadline) == 0:
                    raise error from None
                return Unavailable(f"{address} does not answer a health check")
            # Any other refusal shows that a server is there.
            return error if isinstance(error, Unavailable) else None
        return Unavailable(f"{address} is shutting down") if response == _NOT_SERVING else None

    async def _back_off(self, backoff: Backoff, error: RecurraError) -> None:
        """Sleep until the next attempt, or raise `error` if the time for retries is over."""
        if (delay_s := backoff.delay_s()) is None:
            raise error
        await self._sleep(delay_s)


def _seconds_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - time.monotonic())
