"""Timing the systems under comparison, the "sides", fairly."""

import asyncio
import gc
import statistics

import uvloop

from recurra.core.limits import GC_THRESHOLD

# One loop for every timing: gRPC delivers a closed call's last events late.
run_async = asyncio.Runner(loop_factory=uvloop.new_event_loop).run


def as_a_client():
    """Set the garbage collector as `docs/client.md` advises a client to.

    Existing objects are frozen, since a real client does not hold PyTorch's. The peers that run in
    this process gain from this too.
    """
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)


def medians(rounds, sides):
    """Run each side's function `rounds` times, and return the median of each of its figures.

    The sides alternate, so that changes in the machine's speed affect all alike.
    """
    as_a_client()
    runs = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    return {
        name: {
            key: statistics.median(run[name][key] or 0 for run in runs) or None for key in figures
        }
        for name, figures in runs[0].items()
    }
