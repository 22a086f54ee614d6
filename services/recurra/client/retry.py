"""When to try again after a connection is lost."""

import random
import time

from recurra.core.errors import InternalError, RecurraError, ServerFull, StreamExpired, Unavailable

FIRST_TIMEOUT_S = 1.0
"""How long to retry a server that has never answered: enough for a proxy to try another replica."""


class Backoff:
    """Exponential backoff with jitter, which gives up `timeout_s` after the first failure."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._deadline = timeout_s, 0.0
        self._attempts = 0

    def delay_s(self) -> float | None:
        """Count a failure. Return the seconds to wait before the next attempt, or None to stop."""
        now = time.monotonic()
        if not self._attempts:
            self._deadline = now + self._timeout_s
        self._attempts += 1
        if now >= self._deadline:
            return None
        wait_s = min(0.01 * (2 ** min(self._attempts - 1, 8) - 1), 1.0) * random.uniform(0.5, 1)
        return min(wait_s, self._deadline - now)


def is_connection_loss(error: RecurraError, answered_before: bool) -> bool:
    """Return whether a call's error may mean no more than that its server went away.

    A proxy reports that as INTERNAL when a response had begun. A full server is worth retrying only
    if a server has answered before, since then there are streams to resume.
    """
    if isinstance(error, ServerFull):
        return answered_before
    return isinstance(error, Unavailable | InternalError | StreamExpired)
