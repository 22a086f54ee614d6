"""`Predict`: each whole input runs as a stream that closes at once, so both give one result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from recurra.api.config import StreamConfig
from recurra.api.decoding import Decoding
from recurra.core.errors import RecurraError, TooLarge
from recurra.core.limits import MAX_PREDICT_INPUTS
from recurra.core.recording import Allowance, Recording
from recurra.engine.engine import Engine
from recurra.engine.scheduler import MAX_BATCH_COST, SLICE_COST
from recurra.engine.streams import Call, Failure, Model, Reply, Stream
from recurra.kinds.chunks import Chunk, Data, kind_of_input
from recurra.kinds.results import Result

_RECORDINGS_AT_ONCE = 64

Ready = Chunk | Recording
"""A whole input as the engine is fed it. See `InputKind.prepare`."""


def make_ready(inputs: Sequence[Data]) -> list[Ready]:
    """Check a request against its limits, and read the header of each recording."""
    if len(inputs) > MAX_PREDICT_INPUTS:
        raise TooLarge(f"a request has {len(inputs)} inputs; the limit is {MAX_PREDICT_INPUTS}")
    ready: list[Ready] = []
    allowance = Allowance()
    try:
        for data in inputs:
            ready.append(kind_of_input(data).prepare(data, allowance))
    except RecurraError as error:
        raise error.of_input(len(ready)) from None
    return ready


class Prediction:
    """Gathers the results of one request, and feeds its recordings to the engine as it goes."""

    def __init__(self, engine: Engine, call: Call, count: int) -> None:
        self._engine, self._call = engine, call
        self._items: list[list[Any]] = [[] for _ in range(count)]
        self.undecoded: dict[Stream, Iterator[bytes]] = {}

    def results(self) -> list[Result]:
        """Return each input's result, once `collect` has returned True."""
        return list(map(Result, self._items))

    def collect(self) -> bool:
        """Take in what the engine has answered, and say whether that is everything."""
        while self._call.outbox:
            message = self._engine.collect(self._call)
            if isinstance(message, Failure):
                raise message.error.of_input(message.id)
            assert isinstance(message, Reply)
            for index, items in zip(message.ids, message.final.rows(), strict=True):
                self._items[index] += items
        if self.undecoded:
            self._decode()
        return not self._call.streams

    def _decode(self) -> None:
        """Decode one batch ahead of the engine, so that a long recording takes little memory."""
        sources = list(islice(self.undecoded.items(), _RECORDINGS_AT_ONCE))
        budget = min(SLICE_COST, MAX_BATCH_COST // len(sources))
        for stream, blocks in sources:
            try:
                while stream.unanswered < budget:
                    self._engine.feed(stream, next(blocks))
            except StopIteration:
                self._engine.close(stream)
                del self.undecoded[stream]
            except RecurraError as error:
                raise error.of_input(stream.id) from None


@contextmanager
def predicting(
    engine: Engine,
    model: Model,
    inputs: Sequence[Ready],
    decoding: Decoding,
    wake: Callable[[], object] = tuple,
) -> Iterator[Prediction]:
    """Open a stream for each input, and free them all on exit.

    `wake` is called whenever there is something to collect.
    """
    config = StreamConfig(True, decoding).checked()
    call = engine.start_call(wake, predict=True)
    try:
        prediction = Prediction(engine, call, len(inputs))
        for index, data in enumerate(inputs):
            if isinstance(data, Recording):
                stream = engine.open(call, index, model, config._replace(audio=data.format))
                prediction.undecoded[stream] = data.blocks()
            else:
                stream = engine.open(call, index, model, config)
                try:
                    engine.feed(stream, data)
                    engine.close(stream)
                except RecurraError as error:
                    raise error.of_input(index) from None
        yield prediction
    finally:
        engine.end_call(call)


def predict_now(
    engine: Engine, model: Model, inputs: Sequence[Data], decoding: Decoding
) -> list[Result]:
    """Answer inputs by stepping the engine here, for a caller that owns it."""
    with predicting(engine, model, make_ready(inputs), decoding) as prediction:
        while not prediction.collect():
            engine.step()
    return prediction.results()
