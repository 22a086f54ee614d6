"""The blocking client. Any number of threads may share one."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, cast

import grpc

from recurra.api.config import StreamConfig
from recurra.api.decoding import MODELS_CHOICE, Decoding
from recurra.api.model_info import ModelInfo
from recurra.api.predictor import requests
from recurra.api.sources import END
from recurra.client import channel, fork, timeouts
from recurra.client.endpoint import QUICK_PINGS, Endpoint
from recurra.client.feed import Feed
from recurra.client.mux import TICK_S, BaseStream, Mux, choose
from recurra.client.pending_requests import Config
from recurra.client.unary import Attempts, Stubs
from recurra.core.errors import RecurraError, Unavailable
from recurra.core.limits import DEFAULT_ADDRESS
from recurra.kinds.audio import AudioFormat
from recurra.kinds.chunks import FLUSH, Arrays, Chunk, Data, Sent
from recurra.kinds.results import Result, Update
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
        self.orphaned = False  # set once the client is collected; the call ends with its streams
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
                if self.orphaned:
                    self._end_if_unused()

    def _end_if_unused(self) -> None:
        if not isinstance(self.streams, weakref.WeakValueDictionary):
            # From now on, a stream that its owner has dropped too does not count.
            self.streams = cast(Any, weakref.WeakValueDictionary(self.streams))
        if not self.streams:
            self.fail(Unavailable("the client is closed"))


class Stream(BaseStream):
    """One live stream. Leaving its `with` block cancels whatever is unfinished."""

    def __init__(self, call: _Call, config: Config) -> None:
        self._changed = threading.Condition(call.lock)
        self._generation = fork.generation
        super().__init__(call, config)

    def send(self, chunk: Sent, *, timeout_s: float | None = timeouts.SEND_TIMEOUT_S) -> None:
        """Send raw text, a list of ready words, audio or arrays. Waits while too much is unread."""
        self._send(self._pieces(chunk), timeout_s)

    def flush(self) -> None:
        """End the word and the sentence, or the utterance."""
        self.send(FLUSH)

    def close(self) -> None:
        """End the input. The last updates are still to be read."""
        with self._lock():
            self._close()

    def cancel(self) -> None:
        if self._generation == fork.generation:
            with self._changed:
                self._cancel()

    def receive(self, *, timeout_s: float | None = None) -> Update | None:
        """The next update, or None once the stream has ended."""
        return self._receive(self._take, timeout_s)

    def __iter__(self) -> Iterator[Update]:
        return iter(self.receive, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _lock(self) -> threading.Condition:
        if self._generation != fork.generation:
            raise fork.inherited_stream()
        return self._changed

    def _send(self, pieces: Sequence[tuple[Chunk, int]], timeout_s: float | None) -> None:
        for piece, size in pieces:
            with self._lock():
                while not self._try_send(piece, size):
                    if not self._changed.wait(timeout_s):
                        self._cancel(timeouts.stalled())

    def _receive(self, take: Callable[[], Update | None], timeout_s: float | None) -> Update | None:
        with self._lock():
            self._wait(lambda: self._updates or self._ended, timeout_s)
            return take()

    def _wait(self, until: Callable[[], object], timeout_s: float | None) -> None:
        if not self._changed.wait_for(until, timeout_s):
            raise timeouts.unanswered(timeout_s)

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
        self._connect()

    def models(self, *, every_version: bool = False) -> list[ModelInfo]:
        response = self._ask("ListModels", pb.ListModelsRequest(every_version=every_version))
        return [read_info(info) for info in response.models]

    def model(self, model: str) -> ModelInfo:
        return read_info(self._ask("GetModel", pb.GetModelRequest(model=model)))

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
            try:
                if request.fits:
                    message = channel.predict_request(model, request.inputs, decoding)
                    results += channel.predict_results(self._ask("Predict", message))
                else:
                    chunks, audio = request.as_stream()
                    updates = self.stream(
                        model, chunks, finals_only=True, decoding=decoding, audio=audio
                    )
                    results.append(channel.joined(updates))
            except RecurraError as error:
                raise request.blame(error) from None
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
        self._reconnect_if_forked()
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
        """Send `chunks` as they come, from another thread, and yield the updates.

        If the caller stops early, the chunks that it has had no answer to go to the next stream
        that is given the same iterator.
        """
        with self.open(model, finals_only=finals_only, decoding=decoding, audio=audio) as stream:
            feed = Feed(stream, chunks)
            del chunks  # or the source would seem to be in use when the feed stops
            try:
                threading.Thread(target=_send_all, args=(stream, feed), daemon=True).start()
                while update := stream._receive(feed.take, None):
                    yield update
            finally:
                if stream._generation == fork.generation:
                    feed.stop()

    def close(self) -> None:
        if self._generation != fork.generation:
            return  # the connections are the parent's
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

    def _connect(self) -> None:
        self._channel = self._endpoint.connect(QUICK_PINGS)
        self._stubs = Stubs(self._channel)
        self._lock = threading.RLock()
        self._calls: list[_Call] = []
        self._generation = fork.generation
        weakref.finalize(self, _orphan, self._calls)

    def _reconnect_if_forked(self) -> None:
        """A child has neither the parent's threads nor the use of its connections."""
        if self._generation != fork.generation:
            fork.inherited.append((self._channel, self._stubs, self._calls))
            self._connect()

    def _ask(self, method: str, request: Any) -> Any:
        self._reconnect_if_forked()
        attempts = Attempts(self._endpoint, method, request, self._timeout_s)
        while True:
            try:
                response = attempts.start(self._stubs)
            except grpc.RpcError as failure:
                time.sleep(attempts.delay_s(failure))
                continue
            if (delay_s := attempts.delay_after_s(response)) is None:
                return response
            time.sleep(delay_s)


def _orphan(calls: list[_Call]) -> None:
    """The garbage collector runs this in any thread at any point, so it takes no lock."""
    for call in calls:
        call.orphaned = True


def _send_all(stream: Stream, feed: Feed) -> None:
    try:
        while (chunk := feed.chunks.read()) is not END:
            stream._send(feed.pieces(chunk), None)
        stream.close()
    except BaseException as error:
        with stream._changed:
            feed.fail(error)
