"""The time and memory that one input takes. Run it in a fresh process, to see that input's peak."""

import ctypes
import time
from pathlib import Path

from benchmarks.rounds import as_a_client
from recurra.catalog.local import Local


def _megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def cost(root, name, decoding, small, data):
    """Return the best of three times for `data`, in ms, and the megabytes that it adds to the peak.

    The input `small` is predicted first, to load the model.
    """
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
