"""Timing several sides fairly."""

import asyncio
import gc
import statistics

import uvloop

from recurra.core.limits import GC_THRESHOLD

# One loop for every timing: gRPC delivers a closed call's last events late.
run_async = asyncio.Runner(loop_factory=uvloop.new_event_loop).run


def as_a_client():
    """As `docs/client.md` advises, and with PyTorch's objects, which no client has, set aside. This
    holds for the peers that run in this process too."""
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)


def medians(rounds, sides):
    """Each side's figures. The sides take turns, so that the machine's moods fall on all alike."""
    as_a_client()
    runs = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    return {
        name: {
            key: statistics.median(run[name][key] or 0 for run in runs) or None for key in figures
        }
        for name, figures in runs[0].items()
    }
