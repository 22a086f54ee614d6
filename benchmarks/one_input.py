"""What one input costs, for a process of its own, whose peak memory is then this input's."""

import ctypes
import time
from pathlib import Path

from benchmarks.rounds import as_a_client
from recurra.catalog.local import Local


def _megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def cost(root, name, decoding, small, data):
    """The least of three times, in ms, and the megabytes that the first adds to the peak."""
    local, times, peak = Local(root, device="cpu"), [], None
    local.predict(name, small, decoding=decoding)
    as_a_client()
    ctypes.CDLL(None).malloc_trim(0)  # or a small input would fit in what loading has freed
    Path("/proc/self/clear_refs").write_text("5")
    before = _megabytes("VmRSS")
    for _ in range(3):
        started = time.perf_counter()
        local.predict(name, data, decoding=decoding)
        times.append(time.perf_counter() - started)
        peak = _megabytes("VmHWM") - before if peak is None else peak
    return 1000 * min(times), peak
