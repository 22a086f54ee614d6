"""`ModelStreamInfer`. A sequence is a stream of this call, so no other call can reach it.

Every request gets one response. The engine would join a stream's chunks, so it is given them one at
a time.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from recurra.api.config import StreamConfig
from recurra.core.errors import BadInput, RecurraError
from recurra.engine.streams import NO_NEWS, Failure, Opened, Reply, Stream
from recurra.hosting.handlers import Context
from recurra.inference.call_handler import CallHandler
from recurra.inference.driver import Driver
from recurra.inference.open_inference.dialects import (
    Dialect,
    decoding_of,
    dialect_of,
    reference_of,
    value_of,
)
from recurra.kinds.base import bytes_cost
from recurra.kinds.chunks import Chunk, cost
from recurra.kinds.tensors import TENSORS
from recurra.v1 import open_inference_pb2 as pb
from recurra.wire.status import status_of

_STATELESS_REQUESTS_AT_ONCE = 256
_WAITING_COST = 16  # of a request, beside its chunk and its id

Key = tuple[str, int | str]  # a model's name and a sequence's id


def sequence_id(request: pb.InferRequest) -> int | str:
    """Return a request's sequence id, or 0 or "" if it has none."""
    given = request.parameters.get("sequence_id")
    return 0 if given is None else given.int64_param or given.uint64_param or given.string_param


async def infer_whole(driver: Driver, request: pb.InferRequest, to: pb.InferResponse) -> None:
    """Answer a request that is no part of a sequence."""
    model = await driver.model(reference_of(request.model_name, request.model_version))
    dialect = dialect_of(model)
    if dialect.needs_sequence:
        raise BadInput(
            f"model {model.info.reference} carries state, so give a sequence_id on ModelStreamInfer"
        )
    wanted = dialect.wanted(request)
    results = await driver.predict(model, dialect.read(request), decoding_of(request))
    dialect.write([result.items for result in results], wanted, to)
    to.id = request.id


class _Request(NamedTuple):
    """A request of a sequence that waits for its response."""

    id: str
    chunk: Chunk
    wanted: tuple[str, ...]
    ends: bool

    @property
    def weight(self) -> int:
        """What it counts towards the call's limit on unanswered input while it waits."""
        return cost(self.chunk) + bytes_cost(len(self.id)) + _WAITING_COST


class _Sequence:
    """One sequence: its stream in the engine, and its unanswered requests in order."""

    __slots__ = ("dialect", "items", "key", "requests", "stream", "unanswered")

    def __init__(self, key: Key, stream: Stream, dialect: Dialect) -> None:
        self.key, self.stream, self.dialect = key, stream, dialect
        self.requests: deque[_Request] = deque()  # the first is with the engine
        self.unanswered = 0  # how much of its cost is unanswered
        self.items: list[Any] = []  # its finals so far


class InferHandler(CallHandler):
    """Handles one `ModelStreamInfer` call, with its sequences and its stateless requests."""

    def __init__(self, driver: Driver, context: Context) -> None:
        super().__init__(driver, context)
        self._open: dict[Key, _Sequence] = {}  # those that take more requests
        self._by_stream: dict[int, _Sequence] = {}
        self._ids = count()
        self._ready: list[pb.StreamInferResponse] = []
        self._stateless: set[asyncio.Task[None]] = set()
        self._stateless_slots = asyncio.Semaphore(_STATELESS_REQUESTS_AT_ONCE)

    async def _serve(self) -> None:
        try:
            await super()._serve()
        finally:
            for task in self._stateless:
                task.cancel()

    @property
    def busy(self) -> bool:
        return bool(self._by_stream or self._stateless)

    def expire(self, now: float, timeout_s: float) -> None:
        """End an idle call only if calls are scarce, since `tritonclient` never reopens one."""
        if self.busy or 2 * len(self.engine.calls) > self.engine.limits.max_calls:
            super().expire(now, timeout_s)

    async def take(self, request: pb.InferRequest) -> None:
        if not (number := sequence_id(request)):
            await self._stateless_slots.acquire()
            self._stateless.add(asyncio.create_task(self._answer_stateless(request)))
            return
        flags, key = request.parameters, (request.model_name, number)
        starts = "sequence_start" in flags and value_of(flags["sequence_start"])
        try:
            if starts:
                model = await self.driver.model(
                    reference_of(request.model_name, request.model_version)
                )
                dialect = dialect_of(model)
            elif sequence := self._open.get(key):
                dialect = sequence.dialect
            else:
                raise BadInput(
                    f"sequence {number!r:.60} is not open on this call; it has ended or expired, "
                    "or its first request lacked sequence_start"
                )
            chunk, *more = dialect.read(request)
            if more:
                raise BadInput("a request of a sequence has a batch of 1")
            ends = "sequence_end" in flags and value_of(flags["sequence_end"])
            queued = _Request(request.id, chunk, dialect.wanted(request), ends)
            if starts:
                self._abandon(key)
                config = StreamConfig(True, decoding_of(request))
                stream = self.engine.open(self.call, next(self._ids), model, config)
                stream.continue_on_error = model.pipeline.input_kind is TENSORS
                self._open[key] = self._by_stream[stream.id] = _Sequence(key, stream, dialect)
        except RecurraError as error:
            self._post(self._refusal(request.id, error))
            return
        sequence = self._open.pop(key) if ends else self._open[key]
        sequence.requests.append(queued)
        if len(sequence.requests) > 1:
            self.call.unanswered += queued.weight
        else:
            self._feed(sequence)

    def stop_reading(self) -> None:
        self._input_over = True
        for key in list(self._open):
            self._abandon(key)
        self._news.set()

    def responses(self, message: Reply | Failure | Opened) -> Sequence[pb.StreamInferResponse]:
        responses, self._ready = self._ready, []
        if isinstance(message, Failure):
            if sequence := self._by_stream.get(message.id):
                self._fail(sequence, message.error, responses)
            return responses
        assert isinstance(message, Reply)
        for stream_id, answered, items in zip(
            message.ids, message.costs, message.final.rows(), strict=True
        ):
            sequence = self._by_stream[stream_id]
            sequence.items += items
            sequence.unanswered -= answered
            if not sequence.unanswered:
                queued, response = sequence.requests[0], pb.StreamInferResponse()
                sequence.dialect.write([sequence.items], queued.wanted, response.infer_response)
                response.infer_response.id = queued.id
                responses.append(response)
                self._advance(sequence)
        return responses

    def _feed(self, sequence: _Sequence) -> None:
        """Give a sequence's first request to the engine."""
        stream, queued = sequence.stream, sequence.requests[0]
        if stream.id not in self.call.streams or self._leaving:
            return  # its failure, or the end of the call, is on its way
        self.engine.feed(stream, queued.chunk)
        if queued.ends:
            self.engine.close(stream)
        sequence.unanswered, sequence.items = stream.unanswered, []

    def _advance(self, sequence: _Sequence) -> None:
        """Remove a sequence's answered request, and feed the next or end the sequence."""
        sequence.requests.popleft()
        if sequence.requests:
            self.call.unanswered -= sequence.requests[0].weight
            self._feed(sequence)
        elif self._open.get(sequence.key) is not sequence:
            self._forget(sequence)

    def _fail(self, sequence: _Sequence, error: RecurraError, responses: list[Any]) -> None:
        """Refuse a sequence's first request, and all the others too if its stream has ended."""
        ended = sequence.stream.id not in self.call.streams
        for _ in range(len(sequence.requests) if ended else 1):
            responses.append(self._refusal(sequence.requests[0].id, error))
            self._advance(sequence)
        if ended:
            self._forget(sequence)

    def _abandon(self, key: Key) -> None:
        """Take no more requests for a sequence, and end it once those it has are answered."""
        if (sequence := self._open.pop(key, None)) and not sequence.requests:
            self._forget(sequence)

    def _forget(self, sequence: _Sequence) -> None:
        """End a sequence, and free its stream."""
        self._by_stream.pop(sequence.stream.id, None)
        if self._open.get(sequence.key) is sequence:
            del self._open[sequence.key]
        if sequence.stream.id in self.call.streams:
            self.engine.drop(sequence.stream)

    async def _answer_stateless(self, request: pb.InferRequest) -> None:
        response = pb.StreamInferResponse()
        try:
            await infer_whole(self.driver, request, response.infer_response)
        except RecurraError as error:
            response = self._refusal(request.id, error)
        except Exception as error:
            self.fail(error)
        self._stateless.discard(asyncio.current_task())
        self._stateless_slots.release()
        self._post(response)

    def _post(self, response: pb.StreamInferResponse) -> None:
        """Queue a response that does not come from the engine, and wake the call's writer."""
        self._ready.append(response)
        self.call.post(NO_NEWS)

    def _refusal(self, request_id: str, error: RecurraError) -> pb.StreamInferResponse:
        """Count an error, and return the response that reports it."""
        if self.engine.observer:
            self.engine.observer.failed(error)
        message = status_of(error)[1]
        return pb.StreamInferResponse(
            error_message=message, infer_response=pb.InferResponse(id=request_id)
        )
