"""Translating gRPC's errors into Recurra's, for every client."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from recurra.core.errors import RecurraError, ServerFull, TooLarge, Unavailable
from recurra.core.limits import MAX_MESSAGE_BYTES
from recurra.wire.status import error_of_call


def translated(error: grpc.RpcError, address: str, request: Any = None) -> RecurraError:
    """Return Recurra's error for a failed call to `address`. `request` is that of a unary call."""
    ours = error_of_call(error)
    # gRPC itself refuses an oversized message, with the code that we use for a full server.
    if isinstance(ours, ServerFull) and request and request.ByteSize() > MAX_MESSAGE_BYTES:
        return TooLarge(f"a message may hold {MAX_MESSAGE_BYTES} bytes: {ours}")
    return Unavailable(f"cannot reach {address}: {ours}") if isinstance(ours, Unavailable) else ours


@contextmanager
def translating(address: str, request: Any = None) -> Iterator[None]:
    """Raise a `grpc.RpcError` from inside the block as Recurra's error."""
    try:
        yield
    except grpc.RpcError as error:
        raise translated(error, address, request) from None
