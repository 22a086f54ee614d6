"""What the two clients share about a gRPC channel: its errors and unary messages."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from recurra.client.retry import FIRST_PATIENCE_S, Backoff
from recurra.core.chunks import Data
from recurra.core.decoding import Decoding
from recurra.core.errors import RecurraError, Unavailable
from recurra.core.results import Result, Update
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import write_decoding, write_input
from recurra.wire.results import read_result
from recurra.wire.status import error_of


def translated(error: Any, address: str) -> RecurraError:
    """Our error for a `grpc.RpcError`."""
    ours = error_of(error.code().value[0], error.details() or error.code().name)
    return Unavailable(f"cannot reach {address}: {ours}") if isinstance(ours, Unavailable) else ours


class Attempts:
    """A unary call is safe to repeat, so one whose server goes is tried again for a moment."""

    def __init__(self, address: str, timeout_s: float | None) -> None:
        self._address, self._backoff = address, Backoff(FIRST_PATIENCE_S)
        self._deadline = None if timeout_s is None else time.monotonic() + timeout_s

    @property
    def timeout_s(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def delay_s(self, error: grpc.RpcError) -> float:
        """The wait before the next attempt. Raises our error if there is to be none."""
        ours = translated(error, self._address)
        if isinstance(ours, Unavailable) and (delay_s := self._backoff.delay_s()) is not None:
            return delay_s
        raise ours from None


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
