"""The JSON frames of a stream's WebSocket, which `docs/websocket.md` describes."""

from collections.abc import Sequence
from typing import Any

from aiohttp import web

from recurra.api.config import StreamConfig
from recurra.api.model_info import ModelInfo
from recurra.core.errors import BadInput
from recurra.core.limits import MAX_MESSAGE_BYTES
from recurra.kinds.base import result_kind
from recurra.kinds.chunks import Chunk, as_chunk, checked_cost
from recurra.kinds.objects import JsonObject
from recurra.web import inputs

SUBPROTOCOL = "recurra"
_DATA_KEYS = ("text", "words", "values")
_MESSAGE_KEYS = (*_DATA_KEYS, "flush", "close")
_CONFIG_KEYS = ("audio", "decoding", "finals_only", "resumable")
_CLOSE_TIMEOUT_S = 2.0  # for the client to answer a close frame


def offered_protocols(request: web.BaseRequest) -> list[str]:
    """Return the subprotocols that a handshake offers."""
    offered = ",".join(request.headers.getall("Sec-WebSocket-Protocol", ()))
    return [name.strip() for name in offered.split(",")] if offered else []


async def accept(request: web.BaseRequest) -> web.WebSocketResponse:
    """Complete a stream's handshake."""
    # aiohttp would log an offer that it cannot match, and with it any token.
    if (offered := offered_protocols(request)) and offered[0] != SUBPROTOCOL:
        raise BadInput(f"the first subprotocol must be {SUBPROTOCOL!r}")
    socket = web.WebSocketResponse(
        timeout=_CLOSE_TIMEOUT_S,
        protocols=[SUBPROTOCOL],
        compress=False,
        max_msg_size=MAX_MESSAGE_BYTES + 1,  # it refuses a frame of this very size
    )
    if not socket.can_prepare(request):
        raise BadInput("this route is a WebSocket; post a whole input to the model's /predict")
    await socket.prepare(request)
    return socket


def read_config(given: object) -> StreamConfig:
    """Validate a first frame's `config`. None gives the defaults."""
    if given is None:
        return StreamConfig()
    if not isinstance(given, dict):
        raise BadInput('config is an object, such as {"finals_only": true}')
    inputs.refuse_unknown(given, _CONFIG_KEYS)
    audio = given.get("audio")
    return StreamConfig(
        finals_only=inputs.flag_from_json(given, "finals_only"),
        decoding=inputs.decoding_from_json(given.get("decoding")),
        audio=None if audio is None else inputs.audio_format_from_json(audio),
        resumable=inputs.flag_from_json(given, "resumable"),
    )


def read_message(frame: JsonObject, info: ModelInfo) -> tuple[Chunk | None, bool, bool]:
    """Validate a message, and return its chunk if it has one, its `flush` and its `close`."""
    if len(frame) == 1:  # nearly all are plain text or words
        if type(text := frame.get("text")) is str:
            return text, False, False
        if type(words := frame.get("words")) is list and {*map(type, words)} == {str}:
            return words, False, False
    if "config" in frame or "cursor" in frame or "checkpoint" in frame:
        raise BadInput("`checkpoint`, `config` and `cursor` belong before a stream's first message")
    inputs.refuse_unknown(frame, _MESSAGE_KEYS)
    data, chunk = {key: frame[key] for key in _DATA_KEYS if key in frame}, None
    if len(data) > 1:
        raise BadInput(f"a frame has at most one of: {', '.join(_DATA_KEYS)}")
    if not isinstance(data.get("text", ""), str):
        raise BadInput("text is a string")
    if data:
        checked_cost(chunk := as_chunk(inputs.input_from_json(data, info)))
    return chunk, inputs.flag_from_json(frame, "flush"), inputs.flag_from_json(frame, "close")


def update_frame(
    info: ModelInfo, final: Sequence[Any], provisional: Sequence[Any], answered: int
) -> JsonObject:
    """Describe an update, after which `answered` of the client's messages are wholly answered."""
    as_objects = result_kind(info.result_kind).stream_objects
    return {
        "final": as_objects(final, info.labels, True) if final else [],
        "provisional": as_objects(provisional, info.labels, False) if provisional else [],
        "answered": answered,
    }
