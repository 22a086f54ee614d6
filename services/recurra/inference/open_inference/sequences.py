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
from recurra.engine.pipeline import Takes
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
from recurra.kinds.chunks import Chunk, audio_cost, cost
from recurra.v1 import open_inference_pb2 as pb
from recurra.wire.status import status_of

_WHOLE_REQUESTS_AT_ONCE = 256
_WAITING_COST = 16  # of a request, beside its chunk and its id

Key = tuple[str, int | str]  # a model's name and a sequence's id


def sequence_id(request: pb.InferRequest) -> int | str:
    """0 or "" if it has none."""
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


class _Ask(NamedTuple):
    id: str
    chunk: Chunk
    wanted: tuple[str, ...]
    ends: bool

    @property
    def weight(self) -> int:
        return cost(self.chunk) + audio_cost(len(self.id)) + _WAITING_COST


class _Sequence:
    __slots__ = ("asks", "dialect", "items", "key", "owed", "stream")

    def __init__(self, key: Key, stream: Stream, dialect: Dialect) -> None:
        self.key, self.stream, self.dialect = key, stream, dialect
        self.asks: deque[_Ask] = deque()  # the first is with the engine
        self.owed = 0  # how much of its cost is unanswered
        self.items: list[Any] = []  # its finals so far


class InferHandler(CallHandler):
    def __init__(self, driver: Driver, context: Context) -> None:
        super().__init__(driver, context)
        self._open: dict[Key, _Sequence] = {}  # those that take more requests
        self._by_stream: dict[int, _Sequence] = {}
        self._ids = count()
        self._ready: list[pb.StreamInferResponse] = []
        self._wholes: set[asyncio.Task[None]] = set()
        self._places = asyncio.Semaphore(_WHOLE_REQUESTS_AT_ONCE)

    async def _serve(self) -> None:
        try:
            await super()._serve()
        finally:
            for task in self._wholes:
                task.cancel()

    @property
    def busy(self) -> bool:
        return bool(self._by_stream or self._wholes)

    async def take(self, request: pb.InferRequest) -> None:
        if not (number := sequence_id(request)):
            await self._places.acquire()
            self._wholes.add(asyncio.create_task(self._answer_whole(request)))
            return
        flags, key = request.parameters, (request.model_name, number)
        starts = "sequence_start" in flags and value_of(flags["sequence_start"])
        try:
            if starts:
                model = await self.driver.model(reference_of(key[0], request.model_version))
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
            ask = _Ask(request.id, chunk, dialect.wanted(request), ends)
            if starts:
                self._abandon(key)
                config = StreamConfig(True, decoding_of(request))
                stream = self.engine.open(self.call, next(self._ids), model, config)
                stream.continue_on_error = model.pipeline.takes is Takes.TENSORS
                self._open[key] = self._by_stream[stream.id] = _Sequence(key, stream, dialect)
        except RecurraError as error:
            self._post(self._refusal(request.id, error))
            return
        sequence = self._open.pop(key) if ends else self._open[key]
        sequence.asks.append(ask)
        if len(sequence.asks) > 1:
            self.call.unanswered += ask.weight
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
            sequence.owed -= answered
            if not sequence.owed:
                ask, response = sequence.asks[0], pb.StreamInferResponse()
                sequence.dialect.write([sequence.items], ask.wanted, response.infer_response)
                response.infer_response.id = ask.id
                responses.append(response)
                self._go_on(sequence)
        return responses

    def _feed(self, sequence: _Sequence) -> None:
        stream, ask = sequence.stream, sequence.asks[0]
        if stream.id not in self.call.streams or self._leaving:
            return  # its failure, or the end of the call, is on its way
        self.engine.feed(stream, ask.chunk)
        if ask.ends:
            self.engine.close(stream)
        sequence.owed, sequence.items = stream.unanswered, []

    def _go_on(self, sequence: _Sequence) -> None:
        """Its first request is answered."""
        sequence.asks.popleft()
        if sequence.asks:
            self.call.unanswered -= sequence.asks[0].weight
            self._feed(sequence)
        elif self._open.get(sequence.key) is not sequence:
            self._forget(sequence)

    def _fail(self, sequence: _Sequence, error: RecurraError, responses: list[Any]) -> None:
        """Its first request has failed. If its stream has ended, so have the others."""
        ended = sequence.stream.id not in self.call.streams
        for _ in range(len(sequence.asks) if ended else 1):
            responses.append(self._refusal(sequence.asks[0].id, error))
            self._go_on(sequence)
        if ended:
            self._forget(sequence)

    def _abandon(self, key: Key) -> None:
        """It ends once its requests are answered."""
        if (sequence := self._open.pop(key, None)) and not sequence.asks:
            self._forget(sequence)

    def _forget(self, sequence: _Sequence) -> None:
        self._by_stream.pop(sequence.stream.id, None)
        if self._open.get(sequence.key) is sequence:
            del self._open[sequence.key]
        if sequence.stream.id in self.call.streams:
            self.engine.drop(sequence.stream)

    async def _answer_whole(self, request: pb.InferRequest) -> None:
        response = pb.StreamInferResponse()
        try:
            await infer_whole(self.driver, request, response.infer_response)
        except RecurraError as error:
            response = self._refusal(request.id, error)
        except Exception as error:
            self.fail(error)
        self._wholes.discard(asyncio.current_task())
        self._places.release()
        self._post(response)

    def _post(self, response: pb.StreamInferResponse) -> None:
        self._ready.append(response)
        self.call.post(NO_NEWS)

    def _refusal(self, request_id: str, error: RecurraError) -> pb.StreamInferResponse:
        if self.engine.observer:
            self.engine.observer.failed(error)
        message = status_of(error)[1]
        return pb.StreamInferResponse(
            error_message=message, infer_response=pb.InferResponse(id=request_id)
        )
