"""Starting a server on a core of its own, and reading what it uses."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]


def on_core(core, *command):
    """Return the command, pinned to one CPU core."""
    return ["taskset", "--cpu-list", str(core), *map(str, command)]


@contextmanager
def started(command, **options):
    """Run the command until the block ends, and yield its process."""
    process = subprocess.Popen(command, text=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            for member in family(process.pid):
                member.kill()


@contextmanager
def recurra_server(store, *options, core=SERVER_CORE, listen="127.0.0.1:0"):
    """Run `recurra serve` on one core, and yield its address and process id."""
    serve = [sys.executable, "-m", "recurra.cli", "serve", "--models", store, *options]
    command = on_core(core, *serve, "--listen", listen, "--device", "cpu")
    with started(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        yield process.stdout.readline().split()[-1], process.pid


def free_port():
    """Return a port that is free on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def family(pid):
    """Return the process and all its descendants."""
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(pid):
    """Return the user and system time of a process and all its descendants."""
    return sum(sum(process.cpu_times()[:2]) for process in family(pid))


def pin(core):
    """Move every thread of this process to `core`."""
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, {core})
