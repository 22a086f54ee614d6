"""The share of a server's work that checkpoints take, by the size of a stream's state.

The model only adds to each cell of its state, so no real one does less work for its size.
"""

from functools import partial

import numpy as np
import onnx.parser

from benchmarks.processes import recurra_server
from benchmarks.rounds import medians
from benchmarks.streams import measure
from recurra.client import Tensors, load
from recurra.export.outside.importing import import_model
from recurra.kinds.signature import Hints
from recurra.store.store import Store

KIBIBYTES = 64, 1024, 4096, 32 * 1024
STREAMS = 4
RUNNING_TOTAL = """
<ir_version: 8, opset_import: ["": 16]>
total (float[?, 2560] x, float[?, CELLS] state) => (float[?, 1] y, float[?, CELLS] next) {
    peak = ReduceMax<axes = [1]>(x)
    next = Add(state, peak)
    y = ReduceMin<axes = [1]>(next)
}
"""
# A chunk is as large as 320 ms of filter-bank features.
PIECES = [(Tensors.of({"x": np.ones(2560, np.float32)}), False)]


def run(options):
    """Tabulate the server's CPU time a chunk, with and without checkpoints, by size of state."""
    store, rows = Store(options.work / "checkpoints"), {}
    for size in KIBIBYTES:
        if not store.versions(f"total-{size}"):
            graph = onnx.parser.parse_model(RUNNING_TOTAL.replace("CELLS", str(size * 256)))
            bundle = import_model(graph, Hints(state={"state": "next"}), lambda _: None)
            store.publish(f"total-{size}", bundle)
    with recurra_server(store.root) as (address, pid):

        def side(model, **settings):
            connect = partial(load.multiplexed, address=address, model=model, count=STREAMS)
            seconds = options.seconds * (4 if size > 4096 else 1)  # for several checkpoints
            return measure(partial(connect, **settings), pid, PIECES, seconds, size=lambda _: 1)

        for size in KIBIBYTES:
            sides = {
                "with": partial(side, f"total-{size}"),
                "without": partial(side, f"total-{size}", resume_timeout_s=0),
            }
            cpu_us = {name: one["cpu_us"] for name, one in medians(options.rounds, sides).items()}
            rows[f"{size:,} KiB"] = {
                "cpu_us": cpu_us["with"],
                "cpu_us_with_no_checkpoints": cpu_us["without"],
                "share": 1 - cpu_us["without"] / cpu_us["with"],
            }
    return {"Checkpoints, by the size of the state": rows}
