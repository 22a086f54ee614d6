"""Resuming would hide a proxy that cuts long streams, so these may not resume."""

import time

import pytest

from fixtures.deployment import running_stack


@pytest.mark.timeout(900)
def test_a_busy_and_a_quiet_stream_last_three_minutes_through_the_proxy():
    with (
        running_stack() as stack,
        stack.client(resume_timeout_s=0) as one,
        stack.client(resume_timeout_s=0) as other,
    ):
        busy, quiet, until = one.open("en-pos"), other.open("en-pos"), time.monotonic() + 180
        while time.monotonic() < until:
            busy.send("Dogs bark. " * 100)
            assert busy.receive().final
            time.sleep(0.1)
        quiet.send("Still here. And the next sentence has begun")
        assert len(quiet.receive().final) == 3
