"""Training gives up the cores that other processes are using."""

import os
import subprocess
import sys
import time

import pytest
import torch

from recurra.training import threads


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_threads_follow_the_free_cores(two_threads, monkeypatch):
    others_s = [0, 0.1, 1.7, 2.3, 4.3, 4.3]  # in all, after each second
    readings = (threads._Usage(second - 1e6, used) for second, used in enumerate(others_s))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(threads, "_usage", lambda _: next(readings))
    governor, counts = threads.ThreadGovernor(), []
    for _ in others_s[1:]:
        governor.adjust()
        counts.append(torch.get_num_threads())
    assert counts == [2, 1, 1, 1, 2]


@pytest.mark.parametrize("fixed, expected", [(False, 1), (True, 2)])
def test_a_busy_process_takes_a_thread_unless_the_user_fixed_their_number(
    two_threads, monkeypatch, fixed, expected
):
    cores = set(sorted(os.sched_getaffinity(0))[:2])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cores)
    if fixed:
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
    spin = f"import os\nos.sched_setaffinity(0, {cores})\nprint(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as busy:
        try:
            busy.stdout.readline()
            governor = threads.ThreadGovernor()
            time.sleep(0.5)
            governor.adjust()
        finally:
            busy.kill()
    assert torch.get_num_threads() == expected
    governor.restore()
    assert torch.get_num_threads() == 2
