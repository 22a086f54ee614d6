"""JSON responses, and the one table between our errors and HTTP's status codes."""

import orjson
from aiohttp import web

from recurra.core import errors
from recurra.core.errors import RecurraError
from recurra.kinds.objects import JsonObject


class Forbidden(RecurraError):
    """The request comes from a web page, or names a host, that the server does not allow."""


class UnknownRoute(RecurraError):
    """The API has no such path."""


class WrongMethod(RecurraError):
    """The path does not take this HTTP method."""


class UnsupportedType(RecurraError):
    """The route or the model takes no body of this `Content-Type`."""


STATUS_FOR: dict[type[RecurraError], int] = {
    errors.BadInput: 400,
    errors.Unauthenticated: 401,
    Forbidden: 403,
    errors.UnknownModel: 404,
    UnknownRoute: 404,
    WrongMethod: 405,
    errors.StreamExpired: 408,
    errors.DamagedModel: 409,
    errors.VersionGone: 410,
    errors.TooLarge: 413,
    UnsupportedType: 415,
    errors.ServerFull: 429,
    errors.InternalError: 500,
    errors.Unavailable: 503,
    errors.TimedOut: 504,
}
_HEADERS = {"Content-Type": "application/json", "X-Content-Type-Options": "nosniff"}
_HEADERS_FOR = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def json_bytes(value: object) -> bytes:
    """Encode a value as JSON in UTF-8."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def json_response(value: object, status: int = 200) -> web.Response:
    """Return a response whose body is `value` as JSON."""
    return web.Response(body=json_bytes(value), status=status, headers=_HEADERS)


def error_object(error: RecurraError) -> JsonObject:
    """Describe an error by its `code` and `message`, and the `index` of its input if it has one."""
    kind = type(error) if type(error) in STATUS_FOR else errors.InternalError
    message = str(error).encode(errors="replace").decode()  # it may quote a lone surrogate
    index = {} if error.index is None else {"index": error.index}
    return {"code": kind.__name__, "message": message, **index}


def error_response(error: RecurraError, *, message_only: bool = False) -> web.Response:
    """Return `{"error": ...}` with the error's status.

    It holds the `error_object`, or with `message_only` a string, as Open Inference clients expect.
    """
    described, status = error_object(error), STATUS_FOR.get(type(error), 500)
    response = json_response({"error": described["message"] if message_only else described}, status)
    response.headers.update(_HEADERS_FOR.get(status, {}))
    return response


def routing_error(request: web.Request, refusal: web.HTTPException) -> RecurraError:
    """Return our error for a request that aiohttp has refused."""
    if isinstance(refusal, web.HTTPMethodNotAllowed):
        allowed = " or ".join(sorted(refusal.allowed_methods))
        return WrongMethod(f"{request.path:.200} takes {allowed}, not {request.method}")
    if isinstance(refusal, web.HTTPNotFound):
        return UnknownRoute(f"there is no route {request.path:.200}; see /v1/openapi.json")
    if isinstance(refusal, web.HTTPRequestEntityTooLarge):
        return errors.TooLarge(refusal.text)
    return errors.BadInput(refusal.text)
