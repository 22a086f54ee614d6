"""What the two clients share about a gRPC channel: its errors and unary messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from recurra.api.decoding import Decoding
from recurra.core.errors import RecurraError, ServerFull, TooLarge, Unavailable
from recurra.core.limits import MAX_MESSAGE_BYTES
from recurra.kinds.chunks import Data
from recurra.kinds.results import Result, Update
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import write_decoding, write_input
from recurra.wire.results import read_result
from recurra.wire.status import error_of_call


def translated(error: Any, address: str, request: Any = None) -> RecurraError:
    """Our error for a `grpc.RpcError`. `request` is that of a unary call."""
    ours = error_of_call(error)
    # gRPC itself refuses an oversized message, with the code that we use for a full server.
    if isinstance(ours, ServerFull) and request and request.ByteSize() > MAX_MESSAGE_BYTES:
        return TooLarge(f"a message may hold {MAX_MESSAGE_BYTES} bytes: {ours}")
    return Unavailable(f"cannot reach {address}: {ours}") if isinstance(ours, Unavailable) else ours


@contextmanager
def translating(address: str, request: Any = None) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise translated(error, address, request) from None


def predict_request(model: str, inputs: Iterable[Data], decoding: Decoding) -> pb.PredictRequest:
    request = pb.PredictRequest(model=model, decoding=write_decoding(decoding))
    for data in inputs:
        write_input(data, request.inputs)
    return request


def predict_results(response: pb.PredictResponse) -> list[Result]:
    return list(map(read_result, response.results))


def joined(updates: Iterable[Update]) -> Result:
    return Result.of([item for update in updates for item in update.final])
