"""Server processes that share one port, and are replaced when they die."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from recurra.core.errors import RecurraError, SetupError
from recurra.hosting.logs import start_logging
from recurra.inference import server

_log = logging.getLogger(__name__)
_spawn = multiprocessing.get_context("spawn")  # gRPC's threads do not survive a fork


class Workers:
    """The worker processes of one server."""

    def __init__(self, settings: server.Settings) -> None:
        self._settings = settings
        self.processes: dict[int, BaseProcess] = {}  # by number

    def add(self, numbers: Iterable[int]) -> None:
        """Start the workers with these numbers, and return once they all listen."""
        pipes = []
        for number in numbers:
            ours, theirs = _spawn.Pipe(duplex=False)
            level = logging.getLogger("recurra").getEffectiveLevel()
            process = _spawn.Process(target=_work, args=(self._settings, theirs, level, number))
            process.start()
            theirs.close()
            self.processes[number] = process
            pipes.append(ours)
        for pipe in pipes:
            with pipe:
                try:
                    problem = pipe.recv()
                except EOFError:
                    problem = "a worker died while it was starting"
            if problem:
                raise SetupError(problem)

    def replace_next_to_die(self) -> None:
        """Block until a worker exits, and start another in its place."""
        wait([process.sentinel for process in self.processes.values()])
        for number, process in list(self.processes.items()):
            if not process.is_alive():
                _log.error("replacing a worker", extra={"worker": number, "code": process.exitcode})
                self.add([number])


@contextmanager
def running(settings: server.Settings, count: int) -> Iterator[Workers]:
    """Run `count` workers for the duration of the context."""
    workers = Workers(settings)
    try:
        workers.add(range(count))
        yield workers
    finally:
        for process in workers.processes.values():  # all are told first, so they drain together
            process.terminate()
        for process in workers.processes.values():
            process.join()


def supervise(settings: server.Settings, count: int, on_ready: Callable[[], None]) -> None:
    """Keep `count` workers serving until SIGINT or SIGTERM."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    with running(settings, count) as workers:
        on_ready()
        while True:
            workers.replace_next_to_die()


def _work(settings: server.Settings, pipe: Connection, log_level: int, number: int) -> None:
    """Run one worker. It sends its parent an empty string when it is ready, or its error."""
    start_logging(log_level)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        server.run(settings, lambda: pipe.send(""), number)
    except RecurraError as error:
        pipe.send(str(error))


def _stop_with_parent() -> None:
    """Shut this worker down gracefully once its parent process has died."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
