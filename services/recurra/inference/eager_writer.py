"""Writing to a call without waking a task."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any


class EagerWriter:
    """Runs a write's coroutine by hand, one write at a time.

    `start` runs it until it waits, by which time gRPC has sent the message. Nothing is woken when
    that wait ends: whoever writes next runs the rest, and gets any error that it raises.
    """

    __slots__ = ("_awaited", "_coroutine", "_write")

    def __init__(self, write: Callable[[bytes], Coroutine[Any, Any, None]]) -> None:
        self._write = write
        self._awaited: asyncio.Future[Any] | None = None  # by the write, if one is unfinished

    def start(self, data: bytes) -> None:
        """Begin a write. The last one must have finished."""
        self._coroutine = self._write(data)
        self._resume()

    def try_finish(self) -> bool:
        """Finish the last write if that needs no waiting, and return whether it has finished."""
        while self._awaited is not None:
            if not self._awaited.done():
                return False
            self._resume()
        return True

    async def finish(self) -> None:
        """Wait for the last write to finish."""
        while not self.try_finish():
            assert self._awaited is not None
            await asyncio.wait([self._awaited])

    def close(self) -> None:
        """Finish or cancel the last write, since the call is over."""
        with suppress(Exception):
            self.try_finish()
        if self._awaited is not None:
            self._awaited.cancel()
            self._coroutine.close()

    def _resume(self) -> None:
        self._awaited = None
        try:  # noqa: SIM105, since `suppress` costs as much as the rest of this class
            self._awaited = self._coroutine.send(None)
        except StopIteration:
            pass
