"""The one table between our errors and gRPC's status codes."""

from typing import Any

from grpc import StatusCode

from recurra.core import errors
from recurra.core.errors import RecurraError

_STATUS_FOR: dict[type[RecurraError], StatusCode] = {
    errors.BadInput: StatusCode.INVALID_ARGUMENT,
    errors.TooLarge: StatusCode.OUT_OF_RANGE,
    errors.UnknownModel: StatusCode.NOT_FOUND,
    errors.VersionGone: StatusCode.DATA_LOSS,
    errors.DamagedModel: StatusCode.FAILED_PRECONDITION,
    errors.ServerFull: StatusCode.RESOURCE_EXHAUSTED,
    errors.StreamExpired: StatusCode.ABORTED,
    errors.Unavailable: StatusCode.UNAVAILABLE,
    errors.TimedOut: StatusCode.DEADLINE_EXCEEDED,
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
    errors.InternalError: StatusCode.INTERNAL,
}
_ERROR_FOR = {status.value[0]: error for error, status in _STATUS_FOR.items()}

# A status travels in a header, and clients drop headers past 8 KiB.
_MAX_DETAIL_CHARS = 600
# Keys of trailing metadata.
_ERROR_KEY = "recurra-error"
_INDEX_KEY = "recurra-input-index"


def status_of(error: RecurraError) -> tuple[StatusCode, str]:
    """Return an error's status code, and its message cut to fit in a header."""
    detail = str(error)
    if len(detail) > _MAX_DETAIL_CHARS:
        detail = detail[:_MAX_DETAIL_CHARS] + "..."
    return _STATUS_FOR.get(type(error), StatusCode.INTERNAL), detail


def trailers_of(error: RecurraError) -> tuple[tuple[str, str], ...]:
    """Return the trailing metadata that goes with an error's status."""
    kind = (_ERROR_KEY, type(error).__name__)
    return (kind,) if error.index is None else (kind, (_INDEX_KEY, str(error.index)))


def error_of(code: int, detail: str) -> RecurraError:
    """Return our error for a numeric status code and its message."""
    return _ERROR_FOR.get(code, errors.InternalError)(detail)


def error_of_call(failure: Any) -> RecurraError:
    """Return our error for a `grpc.RpcError`, with the index of its input if it has one."""
    code, detail = failure.code().value[0], failure.details() or failure.code().name
    if not (index := _trailers(failure).get(_INDEX_KEY, "")).isdecimal():
        return error_of(code, detail)
    reason = detail.removeprefix(f"{errors.input_name(int(index))}: ")
    return error_of(code, reason).of_input(int(index))


def is_from_handler(failure: Any) -> bool:
    """Return whether a server's handler raised this `grpc.RpcError`, and not gRPC or a proxy."""
    return _ERROR_KEY in _trailers(failure)


def _trailers(failure: Any) -> dict[str, str]:
    return dict(list(failure.trailing_metadata() or ()))
