"""The one table between our errors and gRPC's status codes."""

from grpc import StatusCode

from recurra.core import errors
from recurra.core.errors import RecurraError
from recurra.core.limits import MAX_MESSAGE_BYTES

_STATUS_FOR: dict[type[RecurraError], StatusCode] = {
    errors.BadInput: StatusCode.INVALID_ARGUMENT,
    errors.TooLarge: StatusCode.OUT_OF_RANGE,
    errors.UnknownModel: StatusCode.NOT_FOUND,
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


def status_of(error: RecurraError) -> tuple[StatusCode, str]:
    detail = str(error)
    if len(detail) > _MAX_DETAIL_CHARS:
        detail = detail[:_MAX_DETAIL_CHARS] + "..."
    return _STATUS_FOR.get(type(error), StatusCode.INTERNAL), detail


def error_of(code: int, detail: str) -> RecurraError:
    kind = _ERROR_FOR.get(code, errors.InternalError)
    # gRPC itself refuses an oversized message, with the code that we use for a full server.
    if kind is errors.ServerFull and "larger than max" in detail:
        return errors.TooLarge(f"a message may hold {MAX_MESSAGE_BYTES} bytes: {detail}")
    return kind(detail)
