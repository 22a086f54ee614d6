"""`/v1/models/NAME/stream`: a WebSocket that carries one stream."""

import asyncio
import base64
import logging
import struct
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from recurra.api.model_info import ModelInfo
from recurra.core.errors import BadInput, InternalError, RecurraError, Unavailable
from recurra.core.limits import MAX_WHOLE_CHECKPOINT_BYTES
from recurra.engine import checkpointing
from recurra.engine.cursors import Cursor, Ledger, MessageCounter
from recurra.engine.streams import NO_NEWS, Checkpoint, Failure, Opened, Reply
from recurra.inference.call_handler import CallHandler
from recurra.inference.driver import Driver
from recurra.inference.http.gate import Gate
from recurra.kinds.chunks import Chunk
from recurra.kinds.columns import Columns, make_all
from recurra.kinds.entities import OUTSIDE
from recurra.kinds.objects import JsonObject
from recurra.kinds.results import standing_partial
from recurra.kinds.tensors import NO_TENSORS
from recurra.kinds.tokens import TOKENS, token_objects
from recurra.v1 import inference_pb2 as pb
from recurra.web import frames
from recurra.web.bodies import parse_object
from recurra.web.inputs import from_base64
from recurra.web.responses import STATUS_FOR, error_object, json_bytes
from recurra.wire.messages import write_resume

_log = logging.getLogger(__name__)
_TEXT = WSMsgType.TEXT  # an enum's member is slow to look up
_TOKEN_PROTOCOL = "bearer."
_FAREWELL_S = 2.5  # for a client to read its error and close
_DIRECT_BYTES = 65_536  # past this much unsent, replies go through the task that waits for room
_NO_DATA: tuple[Chunk, ...] = ([], b"", NO_TENSORS)
_CLOSE_CODE_FOR_STATUS = {
    429: WSCloseCode.TRY_AGAIN_LATER,
    500: WSCloseCode.INTERNAL_ERROR,
    503: WSCloseCode.SERVICE_RESTART,
}


async def stream(driver: Driver, gate: Gate, request: web.Request) -> web.WebSocketResponse:
    """Serve a socket until its stream ends. An error after the handshake is its last frame."""
    if gate.access.token:
        gate.access.check_authorization(_authorization(request))
    if driver.draining:  # refused before the handshake, so that a proxy may try another replica
        raise Unavailable("the server is shutting down")
    socket, error = await frames.accept(request), None
    try:
        await _SocketHandler.handle(driver, _Socket(request, socket))
    except ConnectionError:  # the client has gone
        return socket
    except RecurraError as raised:
        error = raised
    except Exception:
        _log.exception("a stream failed")
        error = InternalError("the server failed on this stream; see its log")
    if error:
        gate.count(error)
    try:
        await asyncio.wait_for(_close(socket, error), _FAREWELL_S)
    except (TimeoutError, ConnectionError):
        _abort(request)
    return socket


def _authorization(request: web.Request) -> str:
    """Return the `Authorization` header, or the same made from a browser's subprotocol."""
    for name in frames.offered_protocols(request):
        if name.startswith(_TOKEN_PROTOCOL):
            with suppress(ValueError):
                token = base64.urlsafe_b64decode(name.removeprefix(_TOKEN_PROTOCOL) + "==")
                return f"Bearer {token.decode()}"
    return request.headers.get("Authorization", "")


async def _close(socket: web.WebSocketResponse, error: RecurraError | None) -> None:
    """Send the error, if there is one, and close with the nearest code that WebSocket has."""
    code = WSCloseCode.OK
    if error:
        await socket.send_frame(json_bytes({"error": error_object(error)}), _TEXT)
        status = STATUS_FOR.get(type(error), 500)
        code = _CLOSE_CODE_FOR_STATUS.get(status, WSCloseCode.POLICY_VIOLATION)
    await socket.close(code=code)


def _abort(request: web.Request) -> None:
    """Drop a connection with whatever is unsent, which a plain close would wait for."""
    if request.transport:
        request.transport.abort()


class _Socket:
    """A WebSocket as a handler's `Connection`."""

    def __init__(self, request: web.Request, socket: web.WebSocketResponse) -> None:
        self.request, self.read, self._send = request, socket.receive, socket.send_frame

    def write(self, message: bytes) -> Coroutine[Any, Any, None]:
        return self._send(message, _TEXT)


class _SocketHandler(CallHandler):
    """Handles one socket. Its requests and responses are frames."""

    eager, serialize = True, staticmethod(json_bytes)
    # These five are set as the stream opens.
    _info: ModelInfo
    _no_data: Chunk  # the empty chunk of the model's kind
    _plain_tokens: bool  # whether its results are tokens with no entities
    _messages: MessageCounter
    _ledger: Ledger | None = None  # `_messages` again, if the stream is resumable
    _opened = False

    def __init__(self, driver: Driver, socket: _Socket) -> None:
        super().__init__(driver, socket)
        self._request, self._transport = socket.request, socket.request.transport
        self._partial: list[Any] = []

    async def _read(self) -> None:
        """Read frames and pass them on, pausing while the call has no room for input.

        It goes on after a `close`, so as to see a client that cancels.
        """
        call, receive = self.call, self._context.read
        try:
            while True:
                while not call.wants_input:
                    await self._room.wait()
                kind, data, _ = await receive()
                if kind is _TEXT:
                    frame = parse_object(data)
                elif kind is WSMsgType.BINARY:
                    frame = None
                else:
                    raise ConnectionResetError
                if not self._opened and not await self._take_opening(frame):
                    continue
                if not call.streams:  # it has ended, which the client is about to hear
                    continue
                if frame is None:
                    self._messages.feed(data, False)
                elif frame:
                    chunk, flush, close = frames.read_message(frame, self._info)
                    chunk = self._no_data if chunk is None else chunk
                    self._messages.feed(chunk, flush and not close)
                    if close:
                        self.stop_reading()
                self.driver.schedule_step()
        except Exception as error:
            self.fail(error)

    def stop_reading(self) -> None:
        if self._ledger:
            self._ledger.check_replayed()
        super().stop_reading()

    async def _take_opening(self, frame: JsonObject | None) -> bool:
        """Hold a checkpoint's part, or else open the stream and return True.

        It removes from `frame` what it uses, and leaves any message.
        """
        frame = frame or {}
        if "checkpoint" in frame:
            part = from_base64("checkpoint", frame.pop("checkpoint"))
            self.take_part(pb.CheckpointPart(data=part))
            self._empty_since = None
            if not frame:
                return False
        config = frames.read_config(frame.pop("config", None))
        checkpoint, cursor = self.checkpoint_of(0, None), frame.pop("cursor", None)
        start = resume = None
        if checkpoint or cursor is not None:
            if cursor is None or not config.resumable:
                raise BadInput("to resume, send the last `cursor` beside a `resumable` config")
            start = Cursor.parse(from_base64("cursor", cursor), checkpoint)
            resume = write_resume(start.delivered, start.progress)
        self.resumable = config.resumable  # for heartbeats while the model loads
        stream = await self.open(0, self._request.match_info["name"], config, resume, checkpoint)
        model, accepted = stream.queue.model, stream.queue.cost_of
        self._info = info = model.info
        self._opened = True
        self._plain_tokens = info.result_kind == TOKENS.name and OUTSIDE not in info.labels
        self._no_data = next(chunk for chunk in _NO_DATA if type(chunk) in accepted)
        self._ledger = Ledger(self.engine, stream, start) if config.resumable else None
        self._messages = self._ledger or MessageCounter(self.engine, stream)
        self.call.post(Opened([0], model, checkpointing.on_opening(stream, checkpoint)))
        return True

    def send_heartbeat(self) -> None:
        self.call.post(NO_NEWS)

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        if self._request.transport and self._request.transport.get_write_buffer_size():
            # The writer waits for a client that does not read, and so cannot end the call.
            asyncio.get_running_loop().call_later(_FAREWELL_S, _abort, self._request)

    def write_reply(self) -> None:
        """Write a lone, plain reply straight to the transport, if its client is keeping up."""
        outbox, transport = self.call.outbox, self._transport
        try:
            if (
                len(outbox) == 1
                and type(reply := outbox[0]) is Reply
                and not (reply.closed or reply.checkpoints)
                and self._news.has_waiter()
                and transport is not None
                and not transport.is_closing()
                and transport.get_write_buffer_size() < _DIRECT_BYTES
            ):
                transport.write(_text_frame(json_bytes(self.respond(outbox.pop()))))
                self._wrote_recently = True
                self._room.set()
            else:
                self._news.set()
        except Exception as error:
            self.fail(error)

    def respond(self, message: Reply | Failure | Opened) -> JsonObject:
        if isinstance(message, Failure):
            raise message.error
        if isinstance(message, Opened):
            return {"model": self._info.reference}
        if not message.ids:
            return {}
        self._messages.note(message)
        (counts, fields, _), answered = message.final, self._messages.answered
        if self._plain_tokens and counts[0] and not (message.provisional or self._partial):
            # A tagger's usual update, made from its columns in half the time.
            tokens = token_objects(zip(*fields, strict=True))
            frame = {"final": [{"tokens": tokens}], "provisional": [], "answered": answered}
        else:
            final, new = _items(message.final), message.provisional and _items(message.provisional)
            self._partial = standing_partial(self._partial, final, new)
            frame = frames.update_frame(self._info, final, self._partial, answered)
        if self._ledger:
            frame["cursor"] = _text(self._ledger.cursor())
        if message.closed:
            frame["done"] = True
        return frame

    def responses(self, message: Reply | Failure | Opened) -> Iterable[JsonObject]:
        if isinstance(message, Failure) or not message.checkpoints:
            return (self.respond(message),)
        return chain([self.respond(message)], self._in_parts(message.checkpoints))

    def _in_parts(self, checkpoints: Sequence[Checkpoint]) -> Iterator[JsonObject]:
        """Yield a checkpoint's frames. The last has its `messages` and its cursor."""
        (checkpoint,) = checkpoints
        assert self._ledger is not None
        for start in range(0, len(checkpoint.data), MAX_WHOLE_CHECKPOINT_BYTES):
            end = start + MAX_WHOLE_CHECKPOINT_BYTES
            frame: JsonObject = {"checkpoint": _text(checkpoint.data[start:end])}
            if end >= len(checkpoint.data):
                frame["messages"] = self._ledger.note_checkpoint(checkpoint)
                frame["cursor"] = _text(self._ledger.cursor())
            yield frame


def _items(columns: Columns) -> list[Any]:
    """Return the items of a reply that has one stream."""
    return make_all(columns.kind, zip(*columns.fields, strict=True)) if columns.counts[0] else []


def _text_frame(payload: bytes) -> bytes:
    """Put the header of a server's text frame (RFC 6455, section 5.2) before its payload."""
    if (size := len(payload)) < 126:
        return struct.pack("!BB", 0x81, size) + payload
    if size < 65_536:
        return struct.pack("!BBH", 0x81, 126, size) + payload
    return struct.pack("!BBQ", 0x81, 127, size) + payload


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
