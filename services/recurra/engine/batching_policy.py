"""The batching policy: when to delay an engine step so that it runs a larger batch.

A step normally runs as soon as any input is waiting. It is delayed in three cases:

1. Only a trickle of live audio is waiting (`should_gather_audio`).
2. `Predict` calls overlap (`on_predict_call` and `wait_for_predict_calls`).
3. The last step left work behind, and new requests may be arriving (`wait_between_steps`).

These are functions of plain data, with no clock, event loop or I/O. Times are seconds on any one
clock. `inference/driver.py` carries out the decisions.
"""

from collections.abc import Iterable
from typing import NamedTuple

AUDIO_GATHER_S = 0.015
"""How long a step is delayed when `should_gather_audio` says so."""
_FULL_AUDIO_BATCH = 64  # this many waiting streams are never delayed
_TRICKLE_DIVISOR = 8  # nor is one in this many of a model's open streams

_PREDICT_QUIET_S, _MAX_PREDICT_WAIT_S = 300e-6, 0.01
_CALLS_BETWEEN_PROBES = 32

_STEP_QUIET_FRACTION, _MAX_STEP_QUIET_S = 0.05, 200e-6

QueueLoad = tuple[bool, int, int]
"""Whether a queue holds live audio, its streams with input waiting, and its model's open streams.

A plain tuple, because up to 64 are made for each message that arrives.
"""


class QuietWait(NamedTuple):
    """A wait that ends once no request has arrived for `quiet_s`, or at `deadline` if sooner."""

    quiet_s: float
    quiet_at: float  # when it ends if nothing more arrives
    deadline: float

    def after_arrival(self, now: float) -> "QuietWait":
        """Return the wait with its quiet period restarted by a request that arrived at `now`."""
        return QuietWait(self.quiet_s, now + self.quiet_s, self.deadline)

    def is_over(self, now: float) -> bool:
        """Return whether the step should run at `now`."""
        return now >= self.quiet_at or now >= self.deadline


def should_gather_audio(backlog: Iterable[QueueLoad]) -> bool:
    """Return whether only live audio waits, from so few streams that more is sure to follow.

    Live audio arrives evenly, and a step for two chunks costs nearly as much as one for ten.
    """
    waiting = 0
    for is_live_audio, ready_streams, open_streams in backlog:
        waiting += ready_streams
        is_trickle = waiting < _FULL_AUDIO_BATCH and waiting * _TRICKLE_DIVISOR < open_streams
        if not (is_live_audio and is_trickle):
            return False
    return waiting > 0


def on_predict_call(calls_until_probe: int, in_flight: int, step_pending: bool) -> tuple[bool, int]:
    """Return whether a new `Predict` call should wait for others, and the next `calls_until_probe`.

    gRPC hands over unary calls one by one, so with no wait each would get a step to itself, and
    they would never be seen to overlap. A lone call therefore waits now and then, as a probe. Once
    a call finds others `in_flight`, the next one that finds none waits too.
    """
    calls_until_probe = 0 if in_flight else calls_until_probe - 1
    if calls_until_probe < 0 and not step_pending:
        return True, _CALLS_BETWEEN_PROBES
    return False, calls_until_probe


def wait_for_predict_calls(now: float) -> QuietWait:
    """Return the wait that lets concurrent `Predict` calls join the one that arrived at `now`."""
    return QuietWait(_PREDICT_QUIET_S, now + _PREDICT_QUIET_S, now + _MAX_PREDICT_WAIT_S)


def wait_between_steps(step_s: float, now: float) -> QuietWait:
    """Return the wait that lets new requests in after a step that took `step_s` and left work.

    A new call needs several passes of the event loop and of gRPC's threads. With one step for each
    pass, calls would queue up outside the engine while it ran small batches. The wait lasts no
    longer than the step did, so the engine keeps at least half of the time.
    """
    quiet_s = min(step_s * _STEP_QUIET_FRACTION, _MAX_STEP_QUIET_S)
    return QuietWait(quiet_s, now + quiet_s, now + step_s)
