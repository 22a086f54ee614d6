"""One sentence a request over HTTP: `en-pos` against spaCy's tagger behind FastAPI and uvicorn."""

import asyncio
import json
import os
import random
import re
import socket
import statistics
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import (
    SERVER_CORE,
    cpu_seconds,
    free_port,
    on_core,
    recurra_server,
    started,
)
from benchmarks.rounds import medians, run_async
from benchmarks.tagging import STARTERS
from recurra.io.files import read_lines

_HOST = "127.0.0.1"
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


class Target(NamedTuple):
    """A running server."""

    port: int
    path: str
    pid: int


def run(options):
    """Measure both servers on one core, with the sentences of EWT's test set.

    A round takes `--seconds` for each server, half with 1 request in flight and half with 64.
    """
    lines = [line[9:] for _, line in read_lines(options.ewt) if line.startswith("# text = ")]
    # A short timing gets through only some of them, so mix the treebank's genres.
    random.Random(0).shuffle(lines)
    tables = {}
    with _recurra() as ours, _spacy(options.peers) as theirs:
        targets = {"spaCy, FastAPI and uvicorn": theirs, "Recurra": ours}
        for target in targets.values():
            _measure(target, lines, 8, 0.5)
        for in_flight in (1, 64):
            sides = {
                name: partial(_measure, target, lines, in_flight, options.seconds / 2)
                for name, target in targets.items()
            }
            rows = medians(options.rounds, sides)
            peer, _ = (row["requests a second"] for row in rows.values())
            for row in rows.values():
                row["times spaCy"] = row["requests a second"] / peer
            tables[f"HTTP, {in_flight} in flight"] = rows
    return tables


@contextmanager
def _recurra():
    port = free_port()
    with recurra_server(STARTERS, "--http", f"{_HOST}:{port}") as (_, pid):
        yield Target(port, "/v1/models/en-pos/predict", pid)


@contextmanager
def _spacy(peers):
    port, script = free_port(), Path(__file__).parent / "peers/spacy_server.py"
    command = on_core(SERVER_CORE, peers / "spacy/bin/python", script, port)
    # Settings that hold OpenBLAS to an older CPU would slow it down.
    environment = {key: value for key, value in os.environ.items() if "OPENBLAS" not in key}
    with started(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while not _is_listening(port):
            assert process.poll() is None, "spaCy's server stopped; run peers/install_peers.sh"
            time.sleep(0.1)
        yield Target(port, "/predict", process.pid)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def _measure(target, lines, in_flight, seconds):
    """Keep `in_flight` requests open for `seconds`, each on a connection of its own."""
    head = f"POST {target.path} HTTP/1.1\r\nHost: {_HOST}\r\nContent-Type: application/json\r\n"
    bodies = [json.dumps({"text": line}) for line in lines]
    requests = cycle(
        [f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode() for body in bodies]
    )
    trips = []

    async def ask_until(deadline):
        """Use a bare socket, since an HTTP client would cost as much as the server does."""
        reader, writer = await asyncio.open_connection(_HOST, target.port)
        while (sent := time.perf_counter()) < deadline:
            writer.write(next(requests))
            headers = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(_LENGTH.search(headers)[1]))
            assert headers.startswith(b"HTTP/1.1 200") and b'"label"' in body, body
            trips.append(time.perf_counter() - sent)
        writer.close()

    async def load():
        begun = time.perf_counter()
        await asyncio.gather(*(ask_until(begun + seconds) for _ in range(in_flight)))
        return time.perf_counter() - begun

    cpu_before = cpu_seconds(target.pid)
    elapsed = run_async(load())
    return {
        "requests a second": len(trips) / elapsed,
        "server CPU a request, µs": 1e6 * (cpu_seconds(target.pid) - cpu_before) / len(trips),
        "median round trip, ms": 1e3 * statistics.median(trips),
    }
