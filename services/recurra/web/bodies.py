"""Reading a request's body, within the limits on its size and on all bodies together."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError

from recurra.core import limits
from recurra.core.errors import BadInput, ServerFull, StreamExpired, TooLarge
from recurra.kinds.objects import JsonObject

# A body of this size counts against no total, so that uploads cannot turn small requests away.
_SMALL_BYTES = 65_536
_held_bytes = 0  # of the larger bodies of this process's open requests


async def read_body(request: web.BaseRequest, limit: int = limits.MAX_MESSAGE_BYTES) -> bytes:
    """Return a request's body, decompressed, or raise `TooLarge` if it passes `limit` bytes."""
    size, content = request.content_length or 0, request.content
    if size > limit:
        raise _too_large(limit)
    if 0 < size <= _SMALL_BYTES and content.is_eof() and "Content-Encoding" not in request.headers:
        return content.read_nowait()
    return await read_pieces(content.readany, limit)


async def read_pieces(read: Callable[[], Awaitable[bytes]], limit: int) -> bytes:
    """Join what `read` gives until it gives nothing. That is held until the current task ends."""
    global _held_bytes
    pieces, size, held = [], 0, 0

    def release(_: object) -> None:
        global _held_bytes
        _held_bytes -= held

    task = asyncio.current_task()  # aiohttp runs each request in a task of its own
    assert task is not None
    task.add_done_callback(release)
    async for piece in _arriving(read):
        pieces.append(piece)
        if (size := size + len(piece)) > limit:
            raise _too_large(limit)
        if size > _SMALL_BYTES:
            _held_bytes, held = _held_bytes + size - held, size
            if _held_bytes > limits.MAX_HELD_BODY_BYTES:
                raise ServerFull("the server holds as many large bodies as it may; try later")
    return b"".join(pieces)


async def read_object(
    request: web.BaseRequest, limit: int = limits.MAX_MESSAGE_BYTES
) -> JsonObject:
    """Return the JSON object that is a request's body."""
    return parse_object(await read_body(request, limit))


def parse_json(text: bytes | str) -> object:
    """Parse any JSON value, or raise `BadInput`."""
    try:
        return orjson.loads(text)
    except ValueError as error:
        raise BadInput(f"not JSON: {error}") from None


def parse_object(text: bytes | str) -> JsonObject:
    """Parse a JSON object, or raise `BadInput`."""
    if not isinstance(value := parse_json(text), dict):
        raise BadInput("the JSON must be an object, in braces")
    return value


async def _arriving(read: Callable[[], Awaitable[bytes]]) -> AsyncIterator[bytes]:
    """Yield a body's pieces, and raise our error if it stalls or cannot be decoded."""
    while True:
        try:
            async with asyncio.timeout(limits.BODY_TIMEOUT_S):
                piece = await read()
        except TimeoutError:
            raise StreamExpired(f"the body stalled for {limits.BODY_TIMEOUT_S:g} s") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise BadInput("the body is cut short, or does not match its encoding") from None
        if not piece:
            return
        yield piece


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body is over the limit of {limit:,} bytes; split it, or stream it")
