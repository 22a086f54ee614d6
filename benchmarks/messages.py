"""What a message of `StreamText` costs a server of `en-pos-live`, against a bare grpcio echo."""

import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.processes import SERVER_CORE, on_core, recurra_server, started
from benchmarks.rounds import medians
from benchmarks.streams import measure
from recurra.client import load

_ROOT = Path(__file__).parents[1]
_MODEL, _ECHO = "en-pos-live", "grpcio echo"


def run(options):
    """Tabulate server CPU a message, alone and at 256 streams. Each message holds one word."""
    prose = re.findall(r"[A-Za-z]+", (_ROOT / "docs/architecture.md").read_text())
    words = random.Random(0).choices(prose, k=50_000)
    ready, raw = [([word], False) for word in words], [(f"{word} ", False) for word in words]
    command = on_core(SERVER_CORE, sys.executable, "-m", "benchmarks.peers.grpc_echo")
    with (
        recurra_server(_ROOT / "models") as ours,
        started(command, stdout=subprocess.PIPE, cwd=_ROOT) as process,
    ):
        echo = process.stdout.readline().strip(), process.pid

        def side(server, pieces, count):
            address, pid = server
            connect = partial(load.one_call_each, address=address, model=_MODEL, count=count)
            return partial(measure, connect, pid, pieces, options.seconds / 3, lambda _: 1)

        def case(count):
            sides = {
                _ECHO: side(echo, ready, count),
                "Recurra, a word": side(ours, ready, count),
                "Recurra, a word of raw text": side(ours, raw, count),
            }
            rows = medians(options.rounds, sides)
            floor = rows[_ECHO]["cpu_us"]
            return {name: row | {"times_echo": row["cpu_us"] / floor} for name, row in rows.items()}

        return {"A message, 256 streams": case(256), "A message, 1 stream": case(1)}
