"""`POST /v1/models/NAME/step`: one key's chunk and state in, its results and next state out."""

import base64

from aiohttp import web

from recurra.api.model_info import ModelInfo
from recurra.api.steps import StepInput
from recurra.core.errors import BadInput
from recurra.engine.step_call import Key, resolve
from recurra.inference.driver import Driver
from recurra.kinds.audio import Audio
from recurra.kinds.base import result_kind
from recurra.kinds.chunks import Chunk, as_chunk, checked_cost
from recurra.kinds.objects import JsonObject
from recurra.web import inputs
from recurra.web.bodies import read_object
from recurra.web.responses import UnsupportedType, json_response

_KEYS = (*inputs.INPUT_KEYS, "state", "flush", "close", "format", "decoding")


async def step(driver: Driver, request: web.Request) -> web.Response:
    """Answer one key's step. The key's error is the request's."""
    if request.content_type != "application/json":
        raise UnsupportedType(
            f"set the Content-Type to application/json, not {request.content_type:.60}"
        )
    inputs.refuse_unknown(request.query, (), "parameter")
    body = await read_object(request)
    inputs.refuse_unknown(body, _KEYS)
    decoding, form = inputs.decoding_from_json(body.get("decoding")), body.get("format")
    given = StepInput(
        state=_read_state(body.get("state")),
        flush=inputs.flag_from_json(body, "flush"),
        close=inputs.flag_from_json(body, "close"),
        audio=None if form is None else inputs.audio_format_from_json(form),
    )
    # The chunk is read last, because the types of its values depend on the state's version.
    (key,) = await resolve(driver.model, request.match_info["name"], [given])
    if not isinstance(key, Key):
        assert key.error
        raise key.error
    info = key.model.info
    key = key._replace(given=given._replace(chunk=_read_chunk(body, info)))
    (answer,) = await driver.step_keys([key], decoding)
    result = result_kind(info.result_kind).as_object(answer.result.items, info.labels)
    state = base64.urlsafe_b64encode(answer.state).decode() if answer.state else None
    return json_response({"model": answer.model, "results": [result], "state": state})


def _read_state(value: object) -> bytes | None:
    """Decode a state from base64url, with or without its padding."""
    if value is None:
        return None
    try:
        if isinstance(value, str):
            return base64.b64decode(value + "=" * (-len(value) % 4), b"-_", validate=True)
    except ValueError:
        pass
    raise BadInput("state is the base64url string that the last step returned, or null to begin")


def _read_chunk(body: JsonObject, info: ModelInfo) -> Chunk | None:
    """Read and validate the body's chunk, if it has one."""
    if not (given := {key: body[key] for key in inputs.INPUT_KEYS if key in body}):
        return None
    data = inputs.input_from_json(given, info)
    chunk: Chunk = data.data if isinstance(data, Audio) else as_chunk(data)
    checked_cost(chunk)
    return chunk
