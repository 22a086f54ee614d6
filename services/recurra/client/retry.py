"""When to try again after a connection is lost."""

import random
import time

from recurra.core.errors import InternalError, RecurraError, ServerFull, StreamExpired, Unavailable

FIRST_PATIENCE_S = 1.0
"""For a server that has not yet answered. Enough for a proxy to choose another replica."""


class Backoff:
    """The waits between attempts, from the first failure until `patience_s` is over."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s, self._deadline = patience_s, 0.0
        self._attempts = 0

    def delay_s(self) -> float | None:
        now = time.monotonic()
        if not self._attempts:
            self._deadline = now + self._patience_s
        self._attempts += 1
        if now >= self._deadline:
            return None
        wait_s = min(0.01 * (2 ** min(self._attempts - 1, 8) - 1), 1.0) * random.uniform(0.5, 1)
        return min(wait_s, self._deadline - now)


def is_loss(error: RecurraError, answered_before: bool) -> bool:
    """Whether a call's error may only mean that its server went. A proxy reports that as INTERNAL
    when a response had begun."""
    if isinstance(error, ServerFull):
        return answered_before
    return isinstance(error, Unavailable | InternalError | StreamExpired)
