"""What the two clients share about a gRPC channel: its options, errors and unary messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from recurra.core.chunks import Data
from recurra.core.decoding import Decoding
from recurra.core.errors import RecurraError, Unavailable
from recurra.core.results import Result, Update
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import write_decoding, write_input
from recurra.wire.results import read_result
from recurra.wire.status import error_of


def options(address: str) -> list[tuple[str, int]]:
    on_this_machine = address.startswith(("127.", "localhost:", "[::1]:"))
    return [
        ("grpc.use_local_subchannel_pool", 1),  # or every channel would share one connection
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", int(not on_this_machine)),
        ("grpc.enable_retries", 0),
        ("grpc.max_reconnect_backoff_ms", 2000),
        # So that a server that vanishes is an error and not a hang.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def translated(error: Any, address: str) -> RecurraError:
    """Our error for a `grpc.RpcError`."""
    ours = error_of(error.code().value[0], error.details() or error.code().name)
    return Unavailable(f"cannot reach {address}: {ours}") if isinstance(ours, Unavailable) else ours


@contextmanager
def translating(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise translated(error, address) from None


def predict_request(model: str, inputs: Iterable[Data], decoding: Decoding) -> pb.PredictRequest:
    request = pb.PredictRequest(model=model, decoding=write_decoding(decoding))
    for data in inputs:
        write_input(data, request.inputs)
    return request


def predict_results(response: pb.PredictResponse) -> list[Result]:
    return list(map(read_result, response.results))


def joined(updates: Iterable[Update]) -> Result:
    return Result.of([item for update in updates for item in update.final])
