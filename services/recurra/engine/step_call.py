"""`Step`: each key runs as a stream that opens from its state, takes a chunk, and is saved again.

A stream is saved only once all its input is answered, so no search or generation is ever under way
in a state. The engine keeps nothing between calls.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from recurra.api.config import StreamConfig
from recurra.api.decoding import Decoding
from recurra.api.steps import StepInput, StepResult, check_state_size, failed
from recurra.core.errors import (
    BadInput,
    DamagedModel,
    RecurraError,
    TooLarge,
    UnknownModel,
    VersionGone,
)
from recurra.core.limits import MAX_PREDICT_INPUTS, MAX_STEP_RESPONSE_BYTES, MAX_STEP_STATE_BYTES
from recurra.engine import checkpointing
from recurra.engine.engine import Engine
from recurra.engine.step_state import SavedState, parse_state, prefix_of
from recurra.engine.streams import Call, Failure, Model, Reply, Stream
from recurra.kinds.chunks import FLUSH

FindModel = Callable[[str], Awaitable[Model]]
"""Returns the model for `NAME` or `NAME@VERSION`."""


class Key(NamedTuple):
    """One key's input, with the model version that it runs on."""

    given: StepInput  # its chunk is a plain one, or None
    model: Model
    saved: SavedState | None


def check_count(count: int) -> None:
    """Refuse a request with too many keys."""
    if count > MAX_PREDICT_INPUTS:
        raise TooLarge(f"a request has {count} inputs; the limit is {MAX_PREDICT_INPUTS}")


async def resolve(
    find: FindModel, reference: str, inputs: Sequence[StepInput | StepResult]
) -> list[Key | StepResult]:
    """Find each key's model version, or else answer the key with its error.

    A key with a state gets the version in that state, and any other gets `reference`. A
    `StepResult` among the inputs is the answer to one that could not be read, and is passed on.
    """
    name, _, pinned = reference.partition("@")
    first: Model | None = None
    versions: dict[int, Model | RecurraError] = {}
    keys: list[Key | StepResult] = []
    for given in inputs:
        if isinstance(given, StepResult):
            keys.append(given)
            continue
        if not given.state:
            first = first or await find(reference)
            keys.append(Key(given, first, None))
            continue
        try:
            saved = parse_state(given.state, name)
        except RecurraError as error:
            keys.append(failed(given, error))
            continue
        if (version := saved.header.version) not in versions:
            versions[version] = await _find_version(find, name, version, pinned)
        if isinstance(model := versions[version], RecurraError):
            keys.append(failed(given, model))
        elif model.digest != saved.header.digest:
            keys.append(failed(given, _gone(name, version, "was replaced by other weights")))
        else:
            keys.append(Key(given, model, saved))
    return keys


async def _find_version(
    find: FindModel, name: str, version: int, pinned: str
) -> Model | RecurraError:
    """Return the model that states of this version run on, or the error that they get."""
    try:
        try:
            model = await find(f"{name}@{version}")
        except UnknownModel:
            # A replica with no such model at all may have the wrong store, and its callers must
            # not discard their states.
            await find(name)
            return _gone(name, version, "is not in the store")
    except (UnknownModel, DamagedModel) as error:
        return error
    if pinned and pinned != str(version):
        return BadInput(
            f"the state began on {name}@{version} and cannot move to version {pinned:.20}; ask for "
            f"{name} to go on with it, or begin again with no state"
        )
    return model


def _gone(name: str, version: int, what: str) -> VersionGone:
    return VersionGone(
        f"the state began on {name}@{version}, which {what}; begin again with no state"
    )


class Stepping:
    """Runs the keys of one request as streams of one call, and gathers their answers."""

    def __init__(self, engine: Engine, call: Call, keys: Sequence[Key | StepResult]) -> None:
        self._engine, self._call, self._keys = engine, call, keys
        self._finals: list[list[Any]] = [[] for _ in keys]
        self._states: list[bytes | None] = [None] * len(keys)
        self._errors: dict[int, RecurraError] = {}

    def start(self, decoding: Decoding) -> None:
        """Open each key's stream in its state, and queue its input. May raise `ServerFull`."""
        config = StreamConfig(True, decoding).checked()
        loaded: dict[Model, dict[Stream, memoryview]] = defaultdict(dict)
        for index, key in enumerate(self._keys):
            if isinstance(key, Key):
                try:
                    stream = self._open(index, key, config)
                    state = _load(stream, key.saved) if key.saved else None
                    self._feed(stream, key.given)
                except (BadInput, TooLarge) as error:
                    self._fail(index, error)
                else:
                    if state is not None:
                        loaded[key.model][stream] = state
        for states in loaded.values():
            for stream in checkpointing.commit_states([*states], [*states.values()]):
                self._fail(stream.id, _misfit(checkpointing.impossible_values()))
        self._save([stream for stream in self._call.streams.values() if not stream.inbox])

    def collect(self) -> bool:
        """Take in what the engine has answered, and say whether that is everything."""
        call = self._call
        while call.outbox:
            message = self._engine.collect(call)
            if isinstance(message, Failure):
                self._fail(message.id, message.error)
                continue
            assert isinstance(message, Reply)
            for index, items in zip(message.ids, message.final.rows(), strict=True):
                self._finals[index] += items
            streams = filter(None, map(call.streams.get, message.ids))
            self._save([one for one in streams if not (one.inbox or one.is_decoding)])
        return not call.streams

    def results(self) -> list[StepResult]:
        """Return each key's answer, once `collect` has returned True."""
        answers = [
            StepResult(final, state, key.model.info.reference) if isinstance(key, Key) else key
            for key, final, state in zip(self._keys, self._finals, self._states, strict=True)
        ]
        for index, error in self._errors.items():
            key = self._keys[index]
            assert isinstance(key, Key)
            answers[index] = failed(key.given, error)
        return answers

    def _open(self, index: int, key: Key, config: StreamConfig) -> Stream:
        """Open a key's stream, in the audio format that the key began with."""
        given, model, saved = key
        if not given.close:
            check_state_size(model.state_bytes)
        audio = saved.audio if saved else given.audio
        if given.audio and given.audio != audio:
            raise BadInput(f"the state began with {audio or 'no audio'}, not {given.audio}")
        if audio:
            config = config._replace(audio=audio.checked())
        elif model.pipeline.takes_audio:
            raise BadInput(f"model {model.info.reference} takes audio: give its format to begin")
        return self._engine.open(self._call, index, model, config)

    def _feed(self, stream: Stream, given: StepInput) -> None:
        chunk: Any = given.chunk
        if chunk is not None:
            self._engine.feed(stream, chunk)
        if given.close:
            self._engine.close(stream)
        elif given.flush:
            self._engine.feed(stream, FLUSH)

    def _save(self, streams: list[Stream]) -> None:
        """Keep the states of streams whose input is all answered, and end the streams."""
        for stream, checkpoint in zip(streams, checkpointing.save(streams), strict=True):
            state = prefix_of(stream.queue.model.info.name, stream.config.audio) + checkpoint.data
            self._engine.drop(stream)
            try:
                check_state_size(len(state))
                self._states[stream.id] = state
            except TooLarge as error:
                self._fail(stream.id, error)

    def _fail(self, index: int, error: RecurraError) -> None:
        if stream := self._call.streams.get(index):
            self._engine.drop(stream)
        self._errors[index] = error


def _load(stream: Stream, saved: SavedState) -> memoryview | None:
    """Load a key's codec state into its stream, and return its recurrent state."""
    try:
        return checkpointing.load_state(stream, saved.header, saved.checkpoint)
    except BadInput as error:
        raise _misfit(error) from None


def _misfit(error: BadInput) -> BadInput:
    return BadInput(f"the state does not fit this step: {error}")


@contextmanager
def stepping(
    engine: Engine,
    keys: Sequence[Key | StepResult],
    decoding: Decoding,
    wake: Callable[[], object] = tuple,
) -> Iterator[Stepping]:
    """Start a request's keys, and free all their streams on exit.

    `wake` is called whenever there is something to collect.
    """
    _check_response_size(keys)
    call = engine.start_call(wake, predict=True)
    try:
        steps = Stepping(engine, call, keys)
        steps.start(decoding)
        yield steps
    finally:
        engine.end_call(call)


def _check_response_size(keys: Sequence[Key | StepResult]) -> None:
    """Bound the states that a request asks for, since keys that begin take no room in it."""
    sizes = [key.model.state_bytes for key in keys if isinstance(key, Key)]
    # A key whose state is too large by itself gets its own error.
    if (total := sum([n for n in sizes if n <= MAX_STEP_STATE_BYTES])) > MAX_STEP_RESPONSE_BYTES:
        raise TooLarge(
            f"the keys' recurrent states have {total:,} bytes together, and the limit is "
            f"{MAX_STEP_RESPONSE_BYTES:,}; send fewer in a request"
        )


def step_now(
    engine: Engine, keys: Sequence[Key | StepResult], decoding: Decoding
) -> list[StepResult]:
    """Answer keys by stepping the engine here, for a caller that owns it."""
    with stepping(engine, keys, decoding) as steps:
        while not steps.collect():
            engine.step()
    return steps.results()
