"""Every behaviour that `Client` and `AsyncClient` share, written once as coroutines.

The coroutines here wait only through the abstract methods of `BaseClient` and `StreamState`. The
asyncio client implements those with the event loop. The blocking client implements them by
blocking its thread, so that its coroutines never suspend and need no event loop to run.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, TypeVar

from recurra.api.config import StreamConfig
from recurra.api.decoding import Decoding
from recurra.api.model_info import ModelInfo
from recurra.api.predictor import Request, requests
from recurra.api.steps import StepInput, StepResult, step_all
from recurra.client import fork
from recurra.client.endpoint import Endpoint
from recurra.client.feed import Feed, Source
from recurra.client.mux import Mux
from recurra.client.stream_state import StreamState
from recurra.client.unary import UnaryCaller
from recurra.core.errors import RecurraError
from recurra.core.limits import DEFAULT_ADDRESS
from recurra.kinds.chunks import Arrays, Data
from recurra.kinds.results import Result
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_info, write_decoding, write_input
from recurra.wire.results import read_result
from recurra.wire.steps import read_step_result, write_step_request
from recurra.wire.tokens import INFERENCE_TOKEN

# With several connections in flight, the server works on one while the client works on another.
_STREAMS_BEFORE_SPREADING = 128
_MAX_CONNECTIONS = 4

CallT = TypeVar("CallT", bound=Mux)
StateT = TypeVar("StateT", bound=StreamState)


class BaseStream(Generic[StateT]):
    """What the two clients' streams share: a public face for a `StreamState`."""

    def __init__(self, state: StateT) -> None:
        self._state = state

    @property
    def model(self) -> str:
        """The version that the stream runs on, as NAME@VERSION."""
        return self._state.model

    @property
    def pending(self) -> int:
        """The cost of the input whose answer has not been read; 0 when the stream has caught up."""
        return self._state.pending


class BaseClient(ABC, Generic[CallT, StateT]):
    """One client's connections: a channel for unary calls, and a few `Multiplex` calls."""

    _state_type: type[StateT]
    _lock: AbstractContextManager[object] = nullcontext()  # guards `_calls`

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

    @abstractmethod
    def _open_channel(self) -> UnaryCaller:
        """Make the channel for unary calls, and whatever else each process needs of its own."""

    @abstractmethod
    def _start_call(self) -> CallT:
        """Start a `Multiplex` call on a new connection."""

    @abstractmethod
    def _run_in_background(self, work: Coroutine[Any, Any, None]) -> object:
        """Run a coroutine in a thread or task of its own."""

    @abstractmethod
    def _disconnect(self) -> Awaitable[None]:
        """Wait for the closed `Multiplex` calls to finish, and close the channel."""

    async def _models(self, every_version: bool) -> list[ModelInfo]:
        """List the served models."""
        response = await self._call("ListModels", pb.ListModelsRequest(every_version=every_version))
        return [read_info(info) for info in response.models]

    async def _model(self, model: str) -> ModelInfo:
        """Describe one served model."""
        return read_info(await self._call("GetModel", pb.GetModelRequest(model=model)))

    async def _predict_many(
        self, model: str, inputs: Iterable[Data | Arrays], decoding: Decoding
    ) -> list[Result]:
        """Run the inputs in as many `Predict` calls as they need, and return a result for each.

        An error about one input is given that input's index in `inputs`.
        """
        results: list[Result] = []
        for request in requests(inputs):
            try:
                if request.fits:
                    message = pb.PredictRequest(model=model, decoding=write_decoding(decoding))
                    for data in request.inputs:
                        write_input(data, message.inputs)
                    results += map(read_result, (await self._call("Predict", message)).results)
                else:
                    results.append(await self._predict_by_stream(model, request, decoding))
            except RecurraError as error:
                raise request.blame(error) from None
        return results

    async def _step_many(
        self, model: str, inputs: Iterable[StepInput], decoding: Decoding
    ) -> list[StepResult]:
        """Run the keys in as many `Step` calls as they need, and return an answer for each."""

        async def send(group: list[StepInput]) -> list[StepResult]:
            response = await self._call("Step", write_step_request(model, group, decoding))
            return list(map(read_step_result, response.outputs))

        return await step_all(send, inputs, decoding)

    async def _open(self, model: str, config: StreamConfig) -> StateT:
        """Open a stream, and return it once a server has admitted it."""
        self._reconnect_if_forked()
        with self._lock:
            stream = self._state_type(self._choose_call(), model, config)
            await stream.wait_until_open(self._timeout_s)
        return stream

    async def _feed(self, model: str, chunks: Source, config: StreamConfig) -> Feed:
        """Open a stream, and start sending `chunks` on it in the background."""
        stream = await self._open(model, config)
        try:
            feed = Feed(stream, chunks)
            self._run_in_background(feed.send_all())
        except BaseException:
            with stream.lock:
                stream.cancel()
            raise
        return feed

    async def _close(self) -> None:
        """End every stream, and close the connections unless they are a parent process's."""
        if self._fork_generation == fork.generation:
            with self._lock:
                for call in self._calls:
                    call.close()
            await self._disconnect()

    async def _predict_by_stream(self, model: str, request: Request, decoding: Decoding) -> Result:
        """Stream one input that is too large for a message, and join its final results."""
        chunks, audio = request.as_stream()
        config = StreamConfig(finals_only=True, decoding=decoding, audio=audio)
        finals: list[Any] = []
        with await self._feed(model, chunks, config) as feed:
            while update := await feed.receive():
                finals += update.final
        return Result(finals)

    def _call(self, method: str, request: Any) -> Awaitable[Any]:
        """Make a unary call, with retries."""
        self._reconnect_if_forked()
        return self._unary.call(method, request, self._timeout_s)

    def _choose_call(self) -> CallT:
        """Return the `Multiplex` call with the fewest streams, or a new one if all are busy."""
        calls = self._calls
        calls[:] = [call for call in calls if call.error is None]
        emptiest = min(calls, key=lambda call: len(call.streams), default=None)
        if emptiest is None or (
            len(emptiest.streams) >= _STREAMS_BEFORE_SPREADING and len(calls) < _MAX_CONNECTIONS
        ):
            calls.append(emptiest := self._start_call())
        return emptiest

    def _connect(self) -> None:
        """Set up this process's connections, to be released when the client is collected."""
        self._unary = self._open_channel()
        self._calls: list[CallT] = []
        self._fork_generation = fork.generation
        weakref.finalize(self, _orphan, self._calls)

    def _reconnect_if_forked(self) -> None:
        """Connect afresh in a child process, which has none of its parent's threads.

        With asyncio that is impossible, and `SetupError` is raised.
        """
        if self._fork_generation != fork.generation:
            fork.inherited.append((self._unary, self._calls))
            self._connect()


def _orphan(calls: Iterable[Mux]) -> None:
    """Tell a collected client's calls to end once their streams have.

    The garbage collector runs this in any thread at any point, so it takes no lock.
    """
    for call in calls:
        call.orphaned = True
