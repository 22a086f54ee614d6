"""Running a store's models in this process, through the same engine as the server's."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from recurra.api.config import StreamConfig
from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.api.model_info import ModelInfo
from recurra.api.predictor import requests
from recurra.api.sources import END, ChunkReader
from recurra.api.steps import StepInput, StepResult, step_all
from recurra.catalog.catalog import Catalog
from recurra.core.coroutines import run_blocking
from recurra.core.errors import RecurraError
from recurra.core.limits import Limits
from recurra.engine.engine import Engine
from recurra.engine.predict import predict_now
from recurra.engine.step_call import resolve, step_now
from recurra.engine.streams import Failure, Model, Reply
from recurra.kinds.audio import AudioFormat
from recurra.kinds.chunks import Arrays, Data, Sent, as_chunk, checked_cost
from recurra.kinds.results import Result, Update, standing_partial
from recurra.runtime.device import choose_device
from recurra.store.store import Store
from recurra.tasks.describe import with_kinds

LIMITS = Limits(max_streams=1024, max_predict_inputs=1024)
"""The admission limits of an engine that runs in the caller's process."""


def predict_all(
    engine: Engine,
    model: Model,
    inputs: Iterable[Data | Arrays],
    decoding: Decoding = DEFAULT_DECODING,
) -> list[Result]:
    """Answer any number of inputs on an engine that the caller owns."""
    results = []
    for request in requests(inputs):
        try:
            results += predict_now(engine, model, request.inputs, decoding)
        except RecurraError as error:
            raise request.blame(error) from None
    return results


class Local:
    """Runs a store's models in this process, with the methods of `recurra.client.Client`.

    Use it from one thread only.
    """

    def __init__(self, store: str | Path, *, device: str = "auto", int8: bool = True) -> None:
        self.device = choose_device(device)
        self._catalog = Catalog(Store(store), self.device, LIMITS, int8=int8)
        self._engine = Engine(LIMITS)

    def models(self) -> list[ModelInfo]:
        """Describe the live version of every model in the store."""
        return list(map(with_kinds, self._catalog.list()))

    def model(self, model: str) -> ModelInfo:
        """Load a model, named NAME or NAME@VERSION, and describe it."""
        return self._catalog.get(model).info

    def predict(
        self, model: str, data: Data | Arrays, *, decoding: Decoding = DEFAULT_DECODING
    ) -> Result:
        """Answer one whole input."""
        return self.predict_many(model, [data], decoding=decoding)[0]

    def predict_many(
        self, model: str, inputs: Iterable[Data | Arrays], *, decoding: Decoding = DEFAULT_DECODING
    ) -> list[Result]:
        """Answer any number of whole inputs, in order."""
        return predict_all(self._engine, self._catalog.get(model), inputs, decoding)

    def step(
        self,
        model: str,
        chunk: Sent | None = None,
        state: bytes | None = None,
        *,
        flush: bool = False,
        close: bool = False,
        decoding: Decoding = DEFAULT_DECODING,
        audio: AudioFormat | None = None,
    ) -> StepResult:
        """Go on from `state` with a chunk, and return the results and the next state."""
        given = StepInput(chunk, state, flush, close, audio)
        return self.step_many(model, [given], decoding=decoding)[0].checked()

    def step_many(
        self, model: str, inputs: Iterable[StepInput], *, decoding: Decoding = DEFAULT_DECODING
    ) -> list[StepResult]:
        """Step any number of keys, and return an answer for each, in order."""

        async def find(reference: str) -> Model:
            return self._catalog.get(reference)

        async def send(group: list[StepInput]) -> list[StepResult]:
            return step_now(self._engine, await resolve(find, model, group), decoding)

        return run_blocking(step_all(send, inputs, decoding))

    def stream(
        self,
        model: str,
        chunks: Iterable[Sent],
        *,
        finals_only: bool = False,
        decoding: Decoding = DEFAULT_DECODING,
        audio: AudioFormat | None = None,
    ) -> Iterator[Update]:
        """Feed chunks to one stream, and yield its updates. Each is answered before the next."""
        engine, partial = self._engine, list[Any]()
        source = ChunkReader(chunks)  # a client's stream may have left chunks of it unanswered
        call = engine.start_call()
        try:
            config = StreamConfig(finals_only, decoding, audio).checked()
            stream = engine.open(call, 0, self._catalog.get(model), config)
            chunk = None
            while chunk is not END:
                if (chunk := source.read()) is END:
                    engine.close(stream)
                else:
                    source.unanswered.clear()  # nothing more is read until this is answered
                    checked_cost(chunk := as_chunk(chunk))
                    engine.feed(stream, chunk)
                while stream.inbox or stream.is_decoding or call.outbox:
                    if not call.outbox:
                        engine.step()
                        continue
                    reply = engine.collect(call)
                    if isinstance(reply, Failure):
                        raise reply.error
                    assert isinstance(reply, Reply)
                    (final,) = reply.final.rows()
                    new = reply.provisional.rows()[0] if reply.provisional else None
                    partial = standing_partial(partial, final, new)
                    yield Update(final, partial)
        finally:
            source.stop()
            engine.end_call(call)
