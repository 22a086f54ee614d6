"""The blocking client: threads and locks around the shared `BaseClient`."""

import threading
import time
import weakref
from collections.abc import AsyncIterable, Coroutine, Iterable, Iterator
from typing import Any, Self, TypeVar, cast

import grpc

from recurra.api.config import StreamConfig
from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.api.model_info import ModelInfo
from recurra.api.steps import StepInput, StepResult
from recurra.client import fork
from recurra.client.base import BaseClient, BaseStream
from recurra.client.endpoint import QUICK_PINGS, Endpoint
from recurra.client.mux import TICK_S, Mux
from recurra.client.stream_state import SEND_TIMEOUT_S, StreamState, no_response
from recurra.client.unary import UnaryCaller
from recurra.core.coroutines import run_blocking
from recurra.core.errors import RecurraError, Unavailable
from recurra.kinds.audio import AudioFormat
from recurra.kinds.chunks import FLUSH, Arrays, Data, Sent
from recurra.kinds.results import Result, Update
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub

_T = TypeVar("_T")


async def _already_done(response: _T) -> _T:
    """Make a blocking stub's response awaitable."""
    return response


async def _blocking_sleep(seconds: float) -> None:
    time.sleep(seconds)


class _Call(Mux):
    """A `Multiplex` call run by threads: a reader, a watchdog, and gRPC's own writer."""

    lock: threading.RLock

    def __init__(self, endpoint: Endpoint, resume_timeout_s: float, lock: threading.RLock) -> None:
        self.lock, self._queued, self._over = lock, threading.Condition(lock), threading.Event()
        super().__init__(self._queued.notify_all, resume_timeout_s)
        self._rpc: Any = None
        self.reader = threading.Thread(target=self._stay_connected, args=(endpoint,), daemon=True)
        self.reader.start()
        threading.Thread(target=self._watchdog, daemon=True).start()

    def fail(self, error: RecurraError) -> None:
        super().fail(error)
        self._over.set()
        if self._rpc:
            self._rpc.cancel()

    def _stay_connected(self, endpoint: Endpoint) -> None:
        """Make one call after another, until the streams are over or cannot resume."""
        try:
            while not self._over.is_set():
                error = self._run_call(endpoint)
                with self.lock:
                    delay_s = self.call_lost(error)
                    self._queued.notify_all()
                self._over.wait(delay_s)
        finally:
            self.close()

    def _run_call(self, endpoint: Endpoint) -> RecurraError:
        """Connect, read responses until the call ends, and return why it ended."""
        with endpoint.connect() as channel:
            with self.lock:
                if self.error:
                    return self.error
                requests = self._outgoing(self.calls_lost)
                self._rpc = InferenceStub(channel).Multiplex(requests, metadata=endpoint.metadata)
            try:
                for response in self._rpc:
                    with self.lock:
                        self.receive(response)
            except grpc.RpcError as error:
                return endpoint.error_of(error)
        return Unavailable(f"the call to {endpoint.address} has ended")

    def _outgoing(self, calls_lost: int) -> Iterator[pb.MultiplexRequest]:
        """Yield requests to gRPC's writer as they are queued, until this call is lost."""
        while True:
            with self.lock:
                while True:
                    if self.error or self.calls_lost != calls_lost:
                        return
                    if (request := self.requests.take()) is not None:
                        break
                    self._queued.wait()
            yield request

    def _watchdog(self) -> None:
        """Cancel a call whose server has gone silent, and close one that nobody can use."""
        while not self._over.wait(TICK_S):
            with self.lock:
                if self.tick():
                    self._rpc.cancel()
                if self.orphaned:
                    if not isinstance(self.streams, weakref.WeakValueDictionary):
                        # From here on, a stream that its owner has dropped too does not count.
                        self.streams = cast(Any, weakref.WeakValueDictionary(self.streams))
                    if not self.streams:
                        self.close()


class _State(StreamState):
    """A stream whose waits block on a condition variable."""

    def __init__(self, call: Mux, model: str, config: StreamConfig) -> None:
        self.condition = threading.Condition(cast(threading.RLock, call.lock))
        super().__init__(call, model, config)

    def wake(self) -> None:
        self.condition.notify_all()

    async def changed(self, timeout_s: float | None = None) -> bool:
        return self.condition.wait(timeout_s)


class Stream(BaseStream[_State]):
    """One live stream, made by `Client.open`.

    Iterating over it yields its updates. Leaving its `with` block cancels whatever is unfinished.
    """

    def send(self, chunk: Sent, *, timeout_s: float | None = SEND_TIMEOUT_S) -> None:
        """Send raw text, a list of pre-tokenised words, audio bytes, an image or a dict of arrays.

        It waits while too much input is pending. If no update is read for `timeout_s`, the stream
        ends with `TimedOut`.
        """
        state = self._state
        pieces = state.split(chunk)
        with state.lock:
            if rest := state.try_send(pieces):
                run_blocking(state.send(rest, timeout_s))

    def flush(self) -> None:
        """End the current sentence, utterance, text to classify or prompt."""
        self.send(FLUSH)

    def close(self) -> None:
        """End the input. The last updates are still to be read."""
        if self._state.fork_generation != fork.generation:
            raise fork.inherited_stream()
        with self._state.lock:
            self._state.close()

    def cancel(self) -> None:
        """End the stream at once, without answers to the pending input."""
        if self._state.fork_generation == fork.generation:
            with self._state.lock:
                self._state.cancel()

    def receive(self, *, timeout_s: float | None = None) -> Update | None:
        """Wait for the next update and return it, or None once the stream has ended.

        After `timeout_s` it raises `TimedOut`, and the stream stays open.
        """
        state = self._state
        if state.fork_generation != fork.generation:
            raise fork.inherited_stream()
        with state.lock:
            if not state.condition.wait_for(lambda: state.updates or state.ended, timeout_s):
                raise no_response(timeout_s)
            return state.take_update()

    def __iter__(self) -> Iterator[Update]:
        return iter(self.receive, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Client(BaseClient[_Call, _State]):
    """A blocking client of the inference service. Any number of threads may share one.

    `address` is HOST:PORT, or grpcs://HOST:PORT for TLS. `timeout_s` bounds each unary call, and
    the wait for a stream to open. `resume_timeout_s` is how long a stream whose server is lost
    looks for another; 0 turns resuming off. `token` and `ca`, the file of a certificate
    authority, default to RECURRA_INFERENCE_TOKEN and RECURRA_TLS_CA.
    """

    _state_type = _State
    _lock: threading.RLock  # one for all of the calls and streams

    def models(self, *, every_version: bool = False) -> list[ModelInfo]:
        """List the live version of each served model, or with `every_version` all versions."""
        return run_blocking(self._models(every_version))

    def model(self, model: str) -> ModelInfo:
        """Describe the model that NAME or NAME@VERSION stands for."""
        return run_blocking(self._model(model))

    def predict(
        self, model: str, data: Data | Arrays, *, decoding: Decoding = DEFAULT_DECODING
    ) -> Result:
        """Run a model on one whole input: a text, a list of words, `Audio`, `Image` or arrays."""
        return run_blocking(self._predict_many(model, [data], decoding))[0]

    def predict_many(
        self, model: str, inputs: Iterable[Data | Arrays], *, decoding: Decoding = DEFAULT_DECODING
    ) -> list[Result]:
        """Return a result for each input, in order. There is no limit on their number or size.

        An error about one input has that input's position as its `index`.
        """
        return run_blocking(self._predict_many(model, inputs, decoding))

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
        """Go on from `state` with a chunk, and return the results and the next state.

        With no state it begins. The server keeps nothing, so any replica can take the next step,
        and repeating a step gives the same answer. `audio` is needed only to begin; `decoding`
        must be the same at every step. A state whose version is gone raises `VersionGone`.
        """
        given = StepInput(chunk, state, flush, close, audio)
        return self.step_many(model, [given], decoding=decoding)[0].checked()

    def step_many(
        self, model: str, inputs: Iterable[StepInput], *, decoding: Decoding = DEFAULT_DECODING
    ) -> list[StepResult]:
        """Step any number of keys, and return an answer for each, in order.

        A key that fails has its `error` set and its state unchanged, and the others go on.
        """
        return run_blocking(self._step_many(model, inputs, decoding))

    def open(
        self,
        model: str,
        *,
        finals_only: bool = False,
        decoding: Decoding = DEFAULT_DECODING,
        audio: AudioFormat | None = None,
    ) -> Stream:
        """Open a stream, and return it once the server has admitted it.

        A stream of audio needs its format as `audio`. `finals_only` turns partial results off.
        """
        return Stream(run_blocking(self._open(model, StreamConfig(finals_only, decoding, audio))))

    def stream(
        self,
        model: str,
        chunks: Iterable[Sent],
        *,
        finals_only: bool = False,
        decoding: Decoding = DEFAULT_DECODING,
        audio: AudioFormat | None = None,
    ) -> Iterator[Update]:
        """Open a stream, send `chunks` as they come from another thread, and yield the updates.

        If the caller stops early, the chunks that it has had no answer to go to the next stream
        that is given the same iterator.
        """
        if isinstance(chunks, AsyncIterable):
            raise TypeError("an asynchronous iterable needs AsyncClient")
        config = StreamConfig(finals_only, decoding, audio)
        with run_blocking(self._feed(model, chunks, config)) as feed:
            del chunks  # or the source would seem to be in use when the feed stops
            while update := run_blocking(feed.receive()):
                yield update

    def close(self) -> None:
        """End every open stream with `Unavailable`, and close the connections."""
        run_blocking(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_channel(self) -> UnaryCaller:
        self._lock = threading.RLock()
        channel = self._endpoint.connect(QUICK_PINGS)
        return UnaryCaller(self._endpoint, channel, _already_done, _blocking_sleep)

    def _start_call(self) -> _Call:
        return _Call(self._endpoint, self._resume_timeout_s, self._lock)

    def _run_in_background(self, work: Coroutine[Any, Any, None]) -> None:
        threading.Thread(target=run_blocking, args=(work,), daemon=True).start()

    async def _disconnect(self) -> None:
        for call in self._calls:
            call.reader.join()
        self._unary.channel.close()
