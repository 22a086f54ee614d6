"""When an engine step is delayed for a larger batch. Every time here is made up."""

import pytest

from recurra.engine import batching_policy as policy


@pytest.mark.parametrize(
    ("backlog", "gathers"),
    [
        ([], False),
        ([(True, 0, 100)], False),
        ([(True, 1, 1)], False),
        ([(True, 1, 8)], False),
        ([(True, 1, 9)], True),
        ([(True, 1, 24)] * 2, True),
        ([(True, 1, 24)] * 3, False),
        ([(True, 63, 10_000)], True),
        ([(True, 63, 10_000), (True, 1, 10_000)], False),
        ([(False, 1, 100)], False),
        ([(True, 1, 100), (False, 1, 100)], False),
    ],
)
def test_only_a_trickle_of_live_audio_is_gathered(backlog, gathers):
    assert policy.should_gather_audio(backlog) is gathers


def calls_that_wait(calls):
    """The indices of the calls that wait. Each is (others in flight, whether a step is pending)."""
    countdown, waiting = 0, []
    for index, call in enumerate(calls):
        waits, countdown = policy.on_predict_call(countdown, *call)
        waiting += [index] * waits
    return waiting


def test_one_lone_predict_call_in_33_waits_as_a_probe():
    assert calls_that_wait([(0, False)] * 70) == [0, 33, 66]


def test_the_first_call_of_every_burst_waits_while_calls_overlap():
    burst = [(0, False), (1, True), (2, True)]
    assert calls_that_wait(burst * 3 + [(0, False)] * 5) == [0, 3, 6, 9]


def test_a_probe_is_put_off_while_a_step_is_pending():
    assert calls_that_wait([(0, True), (0, True), (0, False), (0, False)]) == [2]


def test_a_wait_for_predict_calls_ends_when_they_stop_coming():
    wait = policy.wait_for_predict_calls(5)
    assert [wait.is_over(5 + s) for s in (290e-6, 310e-6)] == [False, True]
    wait = wait.after_arrival(5 + 200e-6)
    assert [wait.is_over(5 + s) for s in (490e-6, 510e-6)] == [False, True]


def test_calls_that_keep_coming_delay_a_step_by_10_ms_at_most():
    wait = policy.wait_for_predict_calls(5).after_arrival(5.0099)
    assert [wait.is_over(now) for now in (5.00995, 5.01005)] == [False, True]


@pytest.mark.parametrize(("step_s", "quiet_s"), [(0.001, 50e-6), (0.1, 200e-6)])
def test_a_wait_between_steps_is_short_and_never_outlasts_the_step(step_s, quiet_s):
    wait = policy.wait_between_steps(step_s, 5)
    assert [wait.is_over(5 + quiet_s * share) for share in (0.9, 1.1)] == [False, True]
    assert wait.after_arrival(5 + step_s).is_over(5 + step_s)
