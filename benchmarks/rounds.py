"""Timing several sides fairly."""

import asyncio
import statistics

import uvloop

# One loop for every timing: gRPC delivers a closed call's last events late.
run_async = asyncio.Runner(loop_factory=uvloop.new_event_loop).run


def medians(rounds, sides):
    """Each side's figures. The sides take turns, so that the machine's moods fall on all alike."""
    runs = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    return {
        name: {
            key: statistics.median(run[name][key] or 0 for run in runs) or None for key in figures
        }
        for name, figures in runs[0].items()
    }
