"""Matching the number of PyTorch's threads to the cores that other processes leave free.

OpenMP's threads spin while they wait for each other. If one of them has to share its core, all
wait for the kernel to schedule it, and a step takes several times as long as on fewer threads.
Making them sleep instead is as slow on an idle virtual machine, where waking a core is costly.
"""

import os
import time
from pathlib import Path
from typing import NamedTuple

import torch

_INTERVAL_S = 0.25
_CPU_TIMES = Path("/proc/stat")


class _Usage(NamedTuple):
    """A reading of the clock, and of the CPU time that other processes have had on our cores."""

    at_s: float
    others_s: float


def _usage(cores: set[int]) -> _Usage:
    names, ticks = {f"cpu{core}" for core in cores}, 0
    for name, *counts in map(str.split, _CPU_TIMES.read_text().splitlines()):
        if name in names:
            ticks += sum(map(int, counts[:3]))  # user, nice and system
    return _Usage(time.monotonic(), ticks / os.sysconf("SC_CLK_TCK") - time.process_time())


class ThreadGovernor:
    """Keeps PyTorch's threads between one and their number when it was made.

    It does nothing if `OMP_NUM_THREADS` fixes that number, or on a system other than Linux.
    """

    def __init__(self) -> None:
        self._most = torch.get_num_threads()
        self._active = _CPU_TIMES.exists() and "OMP_NUM_THREADS" not in os.environ
        if self._active:
            self._cores = os.sched_getaffinity(0)
            self._last = _usage(self._cores)

    def adjust(self) -> None:
        """Use as many threads as there have lately been free cores. Call it between steps."""
        if not self._active or time.monotonic() - self._last.at_s < _INTERVAL_S:
            return
        before, self._last = self._last, _usage(self._cores)
        taken = (self._last.others_s - before.others_s) / (self._last.at_s - before.at_s)
        # A process that competes with us for a core gets only part of it, so round that up.
        free = int(len(self._cores) - taken + 0.25)
        threads = max(1, min(self._most, free))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def restore(self) -> None:
        """Go back to the number of threads that it began with."""
        torch.set_num_threads(self._most)
