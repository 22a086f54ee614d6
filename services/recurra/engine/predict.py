"""Whole inputs, answered as streams that close at once. That is why both give the same result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from recurra.core.chunks import Data
from recurra.core.decoding import Decoding
from recurra.core.errors import TooLarge
from recurra.core.limits import MAX_PREDICT_INPUTS
from recurra.core.results import Result
from recurra.engine.engine import Engine
from recurra.engine.streams import Call, Failure, Model, Reply


class Prediction:
    def __init__(self, engine: Engine, call: Call, count: int) -> None:
        self._engine, self._call = engine, call
        self._items: list[list[Any]] = [[] for _ in range(count)]

    def results(self) -> list[Result]:
        return list(map(Result.of, self._items))

    def collect(self) -> bool:
        """Take in what the engine has answered, and say whether that is everything."""
        while self._call.outbox:
            message = self._engine.collect(self._call)
            if isinstance(message, Failure):
                raise type(message.error)(f"input {message.id + 1}: {message.error}")
            assert isinstance(message, Reply)
            for index, items in zip(message.ids, message.final.rows(), strict=True):
                self._items[index] += items
        return not self._call.streams


@contextmanager
def predicting(
    engine: Engine,
    model: Model,
    inputs: Sequence[Data],
    decoding: Decoding,
    wake: Callable[[], object] = tuple,
) -> Iterator[Prediction]:
    if len(inputs) > MAX_PREDICT_INPUTS:
        raise TooLarge(f"a request has {len(inputs)} inputs; the limit is {MAX_PREDICT_INPUTS}")
    call = engine.start_call(wake, predict=True)
    try:
        for index, data in enumerate(inputs):
            stream = engine.open(call, index, model, finals_only=True, decoding=decoding)
            engine.feed(stream, data)
            engine.close(stream)
        yield Prediction(engine, call, len(inputs))
    finally:
        engine.end_call(call)
