"""The blocking client. Any number of threads may share one."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import grpc

from recurra.client import channel
from recurra.client.mux import BaseStream, Config, Mux, choose
from recurra.core.audio import AudioFormat
from recurra.core.chunks import FLUSH, Chunk, Data
from recurra.core.config import StreamConfig
from recurra.core.decoding import MODELS_CHOICE, Decoding
from recurra.core.errors import TimedOut, Unavailable
from recurra.core.limits import DEFAULT_ADDRESS
from recurra.core.predictor import requests
from recurra.core.results import ModelInfo, Result, Update
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.wire.messages import read_info


class _Call(Mux):
    """A `Multiplex` call on a connection of its own. `lock` guards it and its streams."""

    def __init__(self, address: str, lock: threading.RLock) -> None:
        self.lock, self._drafted = lock, threading.Condition(lock)
        super().__init__(self._drafted.notify)
        self.connection = grpc.insecure_channel(address, channel.options(address))
        responses = InferenceStub(self.connection).Multiplex(self._requests())
        self.reader = threading.Thread(target=self._read, args=(responses, address), daemon=True)
        self.reader.start()

    def _read(self, responses: Iterator[pb.MultiplexResponse], address: str) -> None:
        try:
            for response in responses:
                with self.lock:
                    self.receive(response)
        except grpc.RpcError as error:
            with self.lock:
                self.fail(channel.translated(error, address))
        finally:
            with self.lock:
                self.fail(Unavailable(f"the call to {address} has ended"))
            self.connection.close()

    def _requests(self) -> Iterator[pb.MultiplexRequest]:
        while True:
            with self.lock:
                while (request := self.next_request()) is None and self.error is None:
                    self._drafted.wait()
            if request is None or self.error:
                return
            yield request


class Stream(BaseStream):
    """One live stream. Leaving its `with` block cancels whatever is unfinished."""

    def __init__(self, call: _Call, config: Config) -> None:
        self._changed = threading.Condition(call.lock)
        super().__init__(call, config)

    def send(self, chunk: Chunk, *, timeout_s: float | None = 60.0) -> None:
        """Send raw text, a list of ready words, or audio. Waits while too much is unread."""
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

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout_s: float | None = None) -> None:
        self._address, self._timeout_s = address, timeout_s
        self._channel = grpc.insecure_channel(address, channel.options(address))
        self._stub = InferenceStub(self._channel)
        self._lock = threading.RLock()
        self._calls: list[_Call] = []

    def models(self) -> list[ModelInfo]:
        with channel.translating(self._address):
            response = self._stub.ListModels(pb.ListModelsRequest(), timeout=self._timeout_s)
        return [read_info(info) for info in response.models]

    def model(self, model: str) -> ModelInfo:
        request = pb.GetModelRequest(model=model)
        with channel.translating(self._address):
            return read_info(self._stub.GetModel(request, timeout=self._timeout_s))

    def predict(self, model: str, data: Data, *, decoding: Decoding = MODELS_CHOICE) -> Result:
        """The result for a text, for one sentence as a list of words, or for a recording."""
        return self.predict_many(model, [data], decoding=decoding)[0]

    def predict_many(
        self, model: str, inputs: Iterable[Data], *, decoding: Decoding = MODELS_CHOICE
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
                response = self._stub.Predict(message, timeout=self._timeout_s)
            except grpc.RpcError as error:
                raise request.blame(channel.translated(error, self._address)) from None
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
            call = choose(self._calls, lambda: _Call(self._address, self._lock))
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
        chunks: Iterable[Chunk],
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
            call.connection.close()
            call.reader.join()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
