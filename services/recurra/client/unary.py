"""When a unary call is tried again. Both clients follow this, and add only their way of waiting.

A unary call is safe to repeat, but it may be what killed its server. So after one attempt that may
have reached a server there is one more at most. gRPC reports a failed connection and a lost one
alike, so the wait for a server is spent on health checks, which can harm nothing.
"""

import time
from typing import Any

from recurra.client.channel import translated
from recurra.client.endpoint import Endpoint
from recurra.client.retry import FIRST_PATIENCE_S, Backoff
from recurra.core.errors import RecurraError, TimedOut, Unavailable
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.wire.status import is_from_handler

_HEALTH_TIMEOUT_S = 6.0  # longer than a channel takes to give up making a connection
_NOT_SERVING = b"\x08\x02"  # a HealthCheckResponse; the base install has no stubs for it


class Stubs:
    """The unary methods of one channel, blocking or asyncio."""

    def __init__(self, channel: Any) -> None:
        self.inference = InferenceStub(channel)
        self.check_health = channel.unary_unary("/grpc.health.v1.Health/Check")


class Attempts:
    """Call `start`, then `delay_s` if that fails or `delay_after_s` if it does not, and repeat."""

    def __init__(
        self, endpoint: Endpoint, method: str, request: Any, timeout_s: float | None
    ) -> None:
        self._endpoint, self._method, self._request = endpoint, method, request
        self._deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._backoff = Backoff(FIRST_PATIENCE_S)
        self._lost_a_server = self._checking_health = False

    def start(self, stubs: Stubs) -> Any:
        """Make the next attempt or health check, and return what its stub does."""
        left_s = self._left_s()
        if self._checking_health:
            timeout_s = _HEALTH_TIMEOUT_S if left_s is None else min(left_s, _HEALTH_TIMEOUT_S)
            return stubs.check_health(b"", timeout=timeout_s)
        method = getattr(stubs.inference, self._method)
        return method(self._request, timeout=left_s, metadata=self._endpoint.metadata)

    def delay_s(self, failure: Any) -> float:
        """The wait after a `grpc.RpcError`. Raises our error if no attempt is to follow."""
        error = translated(failure, self._endpoint.address, self._request)
        if self._checking_health:
            if isinstance(error, Unavailable | TimedOut):
                return self._wait_for_server(error)
            self._checking_health = False  # a refusal too shows that a server is there
            return 0.0
        if not isinstance(error, Unavailable):
            raise error from None
        if is_from_handler(failure):  # the server is alive, so the call did not kill it
            return self._wait_for_server(error)
        if self._lost_a_server:
            raise Unavailable(
                f"{error}; the call has lost two servers and may be the cause, so it is not "
                "sent again"
            ) from None
        self._lost_a_server = self._checking_health = True
        self._backoff = Backoff(FIRST_PATIENCE_S)
        return 0.0

    def delay_after_s(self, response: Any) -> float | None:
        """The wait before the next attempt, or None if `response` is the call's answer."""
        if not self._checking_health:
            return None
        if response == _NOT_SERVING:
            return self._wait_for_server(Unavailable(f"{self._endpoint.address} is shutting down"))
        self._checking_health = False
        return 0.0

    def _left_s(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def _wait_for_server(self, error: RecurraError) -> float:
        if isinstance(error, TimedOut):
            if self._left_s() == 0:
                raise error from None
            error = Unavailable(f"{self._endpoint.address} does not answer a health check")
        if (delay_s := self._backoff.delay_s()) is None:
            raise error from None
        return delay_s
