"""The time limits of a stream, which are the same in both clients."""

from recurra.core.errors import TimedOut

SEND_TIMEOUT_S = 60.0


def stalled() -> TimedOut:
    """For a `send` that waited too long. Part of its chunk may have gone, so the stream ends."""
    return TimedOut("the stream is stalled: read its updates while you send")


def unanswered(timeout_s: float | None) -> TimedOut:
    return TimedOut(f"the server said nothing within {timeout_s:g} s")
