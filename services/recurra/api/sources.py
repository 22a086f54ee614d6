"""Reading the iterators that feed streams, so that one iterator can feed several in turn.

A client reads ahead of the answers, and a read that is blocked cannot be taken back. So when a
caller stops a stream early, chunks have left the iterator that the caller has had no answer to.
They are kept here, and the next stream that is given the same iterator gets them first.
"""

import asyncio
import os
import sys
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from contextlib import suppress
from types import AsyncGeneratorType
from typing import Any, NamedTuple

END: Any = object()
"""Takes the place of a chunk when the source has no more, or its reader has stopped."""


class _Raised(NamedTuple):
    """An exception that an iterator raised after its reader had stopped."""

    error: BaseException


class _Source:
    """An iterator, with the chunks that were taken from it and given back."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator
        self.returned: deque[Any] = deque()
        self.readers = 0
        self.busy = False  # whether a reader is inside the iterator
        self.task: asyncio.Task[Any] | None = None  # the last to await the iterator
        self.lock = threading.RLock()  # taken directly, which is quicker than through `changed`
        self.changed = threading.Condition(self.lock)
        self.waiting: list[Callable[[], object]] = []

    def wake(self) -> None:
        """Wake the readers that wait for their turn. The caller holds `changed`."""
        while self.waiting:
            self.waiting.pop()()

    def is_unreachable(self) -> bool:
        """Return whether no caller can pass this iterator again.

        Most iterators allow no weak reference, and a pending read holds a strong one, so this
        counts references.
        """
        pending_read = self.busy and isinstance(self.iterator, AsyncGeneratorType)
        return sys.getrefcount(self.iterator) <= 2 + pending_read  # our field, and the argument


class _Registry:
    """The sources that have a reader or hold chunks, by the id of their iterator."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._in_use: dict[int, _Source] = {}
        self._set_aside: dict[int, _Source] = {}

    def acquire(self, iterator: Any) -> _Source:
        """Register a reader of the iterator, and return its source."""
        key = id(iterator)
        with self._lock:
            source = self._in_use.get(key) or self._set_aside.pop(key, None) or _Source(iterator)
            source.readers += 1
            self._in_use[key] = source
        return source

    def release(self, source: _Source) -> None:
        """Unregister a reader. The source is kept while it holds chunks for a later one."""
        key = id(source.iterator)
        with self._lock:
            source.readers -= 1
            if not source.readers:
                self._in_use.pop(key, None)  # absent in the child of a fork
                self._set_aside[key] = source
        self.sweep()

    def sweep(self) -> None:
        """Forget the sources that hold nothing, or that nobody can ask for again."""
        with self._lock:
            forgotten = [
                self._set_aside.pop(key, source)
                for key, source in list(self._set_aside.items())
                if not (source.busy or source.returned) or source.is_unreachable()
            ]
        for source in forgotten:
            if source.busy and source.task:
                with suppress(RuntimeError):  # its event loop is closed
                    source.task.get_loop().call_soon_threadsafe(source.task.cancel)


_registry = _Registry()


def _forget_sources() -> None:
    global _registry
    _registry = _Registry()


if hasattr(os, "register_at_fork"):  # a child has none of the threads that were reading
    os.register_at_fork(after_in_child=_forget_sources)


class ChunkReader:
    """One stream's access to a source of chunks."""

    def __init__(self, chunks: Iterable[Any] | AsyncIterable[Any]) -> None:
        self.is_async = isinstance(chunks, AsyncIterable)
        self.unanswered: deque[Any] = deque()
        """The chunks that were read. The owner removes each one when its answer begins."""
        self._restarts = isinstance(chunks, Sequence)
        self._stopped = False
        self._source = _registry.acquire(
            aiter(chunks) if isinstance(chunks, AsyncIterable) else iter(chunks)
        )

    def read(self) -> Any:
        """Return the next chunk of a blocking iterator, or `END`."""
        source = self._source
        with source.lock:
            while self._must_wait():
                source.waiting.append(source.changed.notify_all)
                source.changed.wait()
            if self._stopped or source.returned:
                return self._take_returned()
            source.busy = True
        try:
            item = next(source.iterator, END)
        except BaseException as error:
            item = _Raised(error)
        return self._finish_read(item)

    async def read_async(self) -> Any:
        """Return the next chunk of an asynchronous iterator, or `END`."""
        source = self._source
        while self._must_wait():
            source.waiting.append((turn := asyncio.Event()).set)
            await turn.wait()
        if self._stopped or source.returned:
            return self._take_returned()
        source.busy, source.task = True, asyncio.current_task()
        try:
            item = await anext(source.iterator)
        except StopAsyncIteration:
            item = END
        except BaseException as error:
            item = _Raised(error)
        return self._finish_read(item)

    def reject_last(self) -> None:
        """Drop the chunk that was just read, because no stream could take it."""
        with self._source.lock:
            if self.unanswered:
                self.unanswered.pop()

    def stop(self, *, give_back: bool = True) -> None:
        """Read no more, and give the unanswered chunks back to the source. A read that is under
        way goes on, because cancelling it would end a generator, and its chunk is kept too."""
        source = self._source
        with source.lock:
            self._stopped = True
            if give_back and not self._restarts:
                source.returned.extendleft(reversed(self.unanswered))
            self.unanswered.clear()
            source.wake()
        _registry.release(source)

    def _must_wait(self) -> bool:
        """Return whether another reader is inside the iterator, and no chunk is at hand."""
        return self._source.busy and not (self._stopped or self._source.returned)

    def _take_returned(self) -> Any:
        return END if self._stopped else self._hand_over(self._source.returned.popleft())

    def _finish_read(self, item: Any) -> Any:
        """Free the iterator, and return what it gave, or keep that if this reader has stopped."""
        source = self._source
        with source.lock:
            if self._stopped and item is not END:
                source.returned.append(item)
            source.busy = False
            source.wake()
            if not self._stopped:
                return self._hand_over(item)
        _registry.sweep()
        return END

    def _hand_over(self, item: Any) -> Any:
        """Record a chunk as unanswered and return it, or raise what the iterator raised."""
        if type(item) is _Raised:
            raise item.error
        if item is not END:
            self.unanswered.append(item)
        return item
