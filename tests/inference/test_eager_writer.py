"""Writes that run without a task."""

import asyncio

import pytest

from recurra.inference.eager_writer import EagerWriter


class Socket:
    """Takes data at once, and completes the write when the test says so."""

    def __init__(self):
        self.events, self.writer = [], EagerWriter(self._write)

    async def _write(self, data):
        self.events.append(data)
        self.sent = asyncio.get_running_loop().create_future()
        await self.sent
        self.events.append("finished")


def test_a_write_starts_at_once_and_is_finished_by_whoever_comes_next():
    async def run():
        socket = Socket()
        socket.writer.start(b"a")
        assert (socket.events, socket.writer.try_finish()) == ([b"a"], False)
        socket.sent.set_result(None)
        assert socket.writer.try_finish()
        socket.writer.start(b"b")
        asyncio.get_running_loop().call_soon(socket.sent.set_result, None)
        await socket.writer.finish()
        assert socket.events == [b"a", "finished", b"b", "finished"]
        socket.writer.start(b"c")
        socket.sent.set_exception(ConnectionError())
        with pytest.raises(ConnectionError):
            socket.writer.try_finish()

    asyncio.run(run())


def test_closing_finishes_a_sent_write_and_cancels_a_blocked_one():
    async def run():
        sent, blocked = Socket(), Socket()
        for socket in sent, blocked:
            socket.writer.start(b"a")
        sent.sent.set_result(None)
        for socket in sent, blocked:
            socket.writer.close()
        assert (sent.events, blocked.events) == ([b"a", "finished"], [b"a"])
        assert blocked.sent.cancelled()

    asyncio.run(run())
