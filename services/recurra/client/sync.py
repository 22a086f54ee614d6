"""The blocking client. Any number of threads may share one."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import grpc

from recurra.client import channel
from recurra.client.drafts import Config
from recurra.client.endpoint import Endpoint
from recurra.client.mux import TICK_S, BaseStream, Mux, choose
from recurra.core.audio import AudioFormat
from recurra.core.chunks import FLUSH, Arrays, Data, Sent
from recurra.core.config import StreamConfig
from recurra.core.decoding import MODELS_CHOICE, Decoding
from recurra.core.errors import RecurraError, TimedOut, Unavailable
from recurra.core.limits import DEFAULT_ADDRESS
from recurra.core.predictor import requests
from recurra.core.results import ModelInfo, Result, Update
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.wire.messages import read_info
from recurra.wire.tokens import INFERENCE_TOKEN


class _Call(Mux):
    """Each call is on a connection of its own, so that a balancer may send it anywhere.
    `lock` guards this and its streams."""

    def __init__(self, endpoint: Endpoint, resume_timeout_s: float, lock: threading.RLock) -> None:
        self.lock, self._drafted, self._over = lock, threading.Condition(lock), threading.Event()
        super().__init__(self._drafted.notify_all, resume_timeout_s)
        self._call: Any = None
        self.reader = threading.Thread(target=self._run, args=(endpoint,), daemon=True)
        self.reader.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def fail(self, error: RecurraError) -> None:
        super().fail(error)
        self._over.set()
        if self._call:
            self._call.cancel()

    def _run(self, endpoint: Endpoint) -> None:
        try:
            while not self._over.is_set():
                error = self._converse(endpoint)
                with self.lock:
                    delay_s = self.lost(error)
                    self._drafted.notify_all()
                self._over.wait(delay_s)
        finally:
            with self.lock:
                self.fail(Unavailable("the client is closed"))

    def _converse(self, endpoint: Endpoint) -> RecurraError:
        with endpoint.connect() as connection:
            with self.lock:
                if self.error:
                    return self.error
                requests = self._requests(self.calls_lost)
                self._call = InferenceStub(connection).Multiplex(
                    requests, metadata=endpoint.metadata
                )
            try:
                for response in self._call:
                    with self.lock:
                        self.receive(response)
            except grpc.RpcError as error:
                return channel.translated(error, endpoint.address)
        return Unavailable(f"the call to {endpoint.address} has ended")

    def _requests(self, calls_lost: int) -> Iterator[pb.MultiplexRequest]:
        while True:
            with self.lock:
                while True:
                    if self.error or self.calls_lost != calls_lost:
                        return
                    if (request := self.drafts.take()) is not None:
                        break
                    self._drafted.wait()
            yield request

    def _watch(self) -> None:
        while not self._over.wait(TICK_S):
            with self.lock:
                if self.gone_quiet():
                    self._call.cancel()


class Stream(BaseStream):
    """One live stream. Leaving its `with` block cancels whatever is unfinished."""

    def __init__(self, call: _Call, config: Config) -> None:
        self._changed = threading.Condition(call.lock)
        super().__init__(call, config)

    def send(self, chunk: Sent, *, timeout_s: float | None = 60.0) -> None:
        """Send raw text, a list of ready words, audio or arrays. Waits while too much is unread."""
        for piece, size in self._pieces(chunk):
            with self._changed:
                while not self._try_send(piece, size):
                    if not self._changed.wait(timeout_s):
                        # Part of the chunk may have gone, so the stream cannot go on.
                        error = TimedOut("the stream is stalled: read its updates while you send")
                        self._cancel(error)

    def flush(self) -> None:
        """End the word and the sentence, or the utterance."""
        self.send(FLUSH)

    def close(self) -> None:
        """End the input. The last updates are still to be read."""
        with self._changed:
            self._close()

    def cancel(self) -> None:
        with self._changed:
            self._cancel()

    def receive(self, *, timeout_s: float | None = None) -> Update | None:
        """The next update, or None once the stream has ended."""
        with self._changed:
            self._wait(lambda: self._updates or self._ended, timeout_s)
            return self._take()

    def __iter__(self) -> Iterator[Update]:
        return iter(self.receive, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _wait(self, until: Callable[[], object], timeout_s: float | None) -> None:
        if not self._changed.wait_for(until, timeout_s):
            raise TimedOut(f"the server said nothing within {timeout_s:g} s")

    def _wake(self) -> None:
        self._changed.notify_all()


class Client:
    """`timeout_s` bounds each unary call, and the wait for a stream to open."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout_s: float | None = None,
        resume_timeout_s: float = 30.0,
        token: str | None = None,
        ca: str | Path | None = None,
    ) -> None:
        self._endpoint = Endpoint(address, token, INFERENCE_TOKEN, ca)
        self._timeout_s, self._resume_timeout_s = timeout_s, resume_timeout_s
        self._channel = self._endpoint.connect()
        self._stub = InferenceStub(self._channel)
        self._lock = threading.RLock()
        self._calls: list[_Call] = []

    def models(self, *, every_version: bool = False) -> list[ModelInfo]:
        response = self._ask(
            self._stub.ListModels, pb.ListModelsRequest(every_version=every_version)
        )
        return [read_info(info) for info in response.models]

    def model(self, model: str) -> ModelInfo:
        return read_info(self._ask(self._stub.GetModel, pb.GetModelRequest(model=model)))

    def predict(
        self, model: str, data: Data | Arrays, *, decoding: Decoding = MODELS_CHOICE
    ) -> Result:
        """The result for a text, for one sentence as a list of words, or for a recording."""
        return self.predict_many(model, [data], decoding=decoding)[0]

    def predict_many(
        self, model: str, inputs: Iterable[Data | Arrays], *, decoding: Decoding = MODELS_CHOICE
    ) -> list[Result]:
        """A result for each input, in order. There is no limit on their number or size."""
        results = []
        for request in requests(inputs):
            if not request.fits:
                chunks, audio = request.as_stream()
                updates = self.stream(
                    model, chunks, finals_only=True, decoding=decoding, audio=audio
                )
                results.append(channel.joined(updates))
                continue
            message = channel.predict_request(model, request.inputs, decoding)
            try:
                response = self._ask(self._stub.Predict, message)
            except RecurraError as error:
                raise request.blame(error) from None
            results += channel.predict_results(response)
        return results

    def open(
        self,
        model: str,
        *,
        finals_only: bool = False,
        decoding: Decoding = MODELS_CHOICE,
        audio: AudioFormat | None = None,
    ) -> Stream:
        """A new stream, once the server has admitted it. One of audio needs its format."""
        with self._lock:
            call = choose(
                self._calls, lambda: _Call(self._endpoint, self._resume_timeout_s, self._lock)
            )
            stream = Stream(call, Config(model, StreamConfig(finals_only, decoding, audio)))
            try:
                stream._wait(stream._is_open, self._timeout_s)
            except BaseException:
                stream.cancel()
                raise
        return stream

    def stream(
        self,
        model: str,
        chunks: Iterable[Sent],
        *,
        finals_only: bool = False,
        decoding: Decoding = MODELS_CHOICE,
        audio: AudioFormat | None = None,
    ) -> Iterator[Update]:
        """Send `chunks` as they come, from another thread, and yield the updates."""
        failures: list[Exception] = []

        def send_all() -> None:
            try:
                for chunk in chunks:
                    stream.send(chunk, timeout_s=None)
                stream.close()
            except Exception as error:
                failures.append(error)
                stream.cancel()

        with self.open(model, finals_only=finals_only, decoding=decoding, audio=audio) as stream:
            threading.Thread(target=send_all, daemon=True).start()
            yield from stream
        if failures:
            raise failures[0]

    def close(self) -> None:
        with self._lock:
            for call in self._calls:
                call.fail(Unavailable("the client is closed"))
        for call in self._calls:
            call.reader.join()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: Any, request: Any) -> Any:
        attempts = channel.Attempts(self._endpoint.address, self._timeout_s)
        while True:
            try:
                return method(request, timeout=attempts.timeout_s, metadata=self._endpoint.metadata)
            except grpc.RpcError as error:
                time.sleep(attempts.delay_s(error))
