"""What `Step` takes and returns for each key, and how every caller groups keys into requests."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from recurra.api.decoding import Decoding
from recurra.core.errors import BadInput, RecurraError, TooLarge
from recurra.core.limits import MAX_MESSAGE_BYTES, MAX_PREDICT_INPUTS, MAX_STEP_STATE_BYTES
from recurra.kinds.audio import AudioFormat
from recurra.kinds.base import BYTES_PER_COST
from recurra.kinds.chunks import FLUSH, Sent, as_chunk, checked_cost, split
from recurra.kinds.results import Result
from recurra.kinds.tensors import Tensors

# These bound from above what protobuf adds to a request, a key, and each string or tensor.
_REQUEST_BYTES, _KEY_BYTES, _ITEM_BYTES = 1024, 48, 96
_BYTES_PER_CHAR = 4
_PIECE_BYTES = 2**20  # of a chunk that takes several steps; it fits beside the largest state


class StepInput(NamedTuple):
    """One key's part of a `Step` call."""

    chunk: Sent | None = None  # as a stream takes it
    state: bytes | None = None  # from this key's last step; None to begin
    flush: bool = False  # after the chunk, end the sentence, utterance, document or prompt
    close: bool = False  # flush, and return no state
    audio: AudioFormat | None = None  # needed to begin audio; the state remembers it


class StepResult(NamedTuple):
    """One key's answer from a `Step` call."""

    final: list[Any]  # the results that follow those of the key's earlier steps
    state: bytes | None  # for its next step: None once closed, and unchanged if this step failed
    model: str = ""  # the version that answered, as NAME@VERSION
    error: RecurraError | None = None  # why this key's step failed, if it did

    @property
    def result(self) -> Result:
        """The finals as a `Result`. If the step failed, this raises its error."""
        return Result(self.checked().final)

    def checked(self) -> "StepResult":
        """Return this answer, or raise its error."""
        if self.error:
            raise self.error
        return self


def failed(given: StepInput, error: RecurraError) -> StepResult:
    """Return the answer to a key whose step failed. Storing its state loses nothing."""
    return StepResult([], given.state, "", error.with_traceback(None))


def check_state_size(size: int) -> None:
    """Refuse a state of `size` bytes if it could not travel in a message beside a chunk."""
    if size > MAX_STEP_STATE_BYTES:
        raise TooLarge(
            f"the state needs {size:,} bytes, and Step carries at most {MAX_STEP_STATE_BYTES:,}; "
            "use a stream, or flush sooner if it holds much unfinished input"
        )


Send = Callable[[list[StepInput]], Awaitable[list[StepResult]]]
"""Makes one `Step` request of valid inputs."""


async def step_all(send: Send, inputs: Iterable[StepInput], decoding: Decoding) -> list[StepResult]:
    """Answer any number of keys, in order, in as many requests as they need."""
    if isinstance(inputs, StepInput):
        raise BadInput("step_many takes a list of StepInput; use step for one")
    decoding = decoding.checked()
    settings = _size_of([*decoding.phrases, *decoding.vocabulary, *decoding.stop])
    capacity = MAX_MESSAGE_BYTES - _REQUEST_BYTES - settings
    answers: dict[int, StepResult] = {}
    group: dict[int, StepInput] = {}
    room = capacity
    for index, given in enumerate(inputs):
        if not isinstance(given, StepInput):
            raise BadInput(f"step_many takes a list of StepInput, not of {given!r:.60}")
        try:
            one, size = _validated(given)
            if size > capacity:
                answers[index] = await _step_in_pieces(send, one)
                continue
        except (BadInput, TooLarge) as error:
            answers[index] = failed(given, error)
            continue
        if size > room or len(group) == MAX_PREDICT_INPUTS:
            answers.update(zip(group, await _send_or_halve(send, [*group.values()]), strict=True))
            group, room = {}, capacity
        group[index] = one
        room -= size
    if group:
        answers.update(zip(group, await _send_or_halve(send, [*group.values()]), strict=True))
    return [answers[index] for index in range(len(answers))]


def _validated(given: StepInput) -> tuple[StepInput, int]:
    """Check a caller's input. Return it with a plain chunk, and its most bytes in a request."""
    chunk, state, flush, close, audio = given
    if not (state is None or isinstance(state, bytes)):
        raise BadInput(f"a state is the bytes that the last step returned, not {state!r:.60}")
    size = len(state) if state else 0
    check_state_size(size)
    if chunk is FLUSH:
        chunk, flush = None, True
    elif chunk is not None:
        checked_cost(chunk := as_chunk(chunk))
        size += _size_of(chunk)
    one = StepInput(chunk, state, bool(flush), bool(close), audio and audio.checked())
    return one, size + _KEY_BYTES


def _size_of(chunk: Any) -> int:
    """Return the most bytes that a valid chunk takes up in a request."""
    if isinstance(chunk, Tensors):
        names = sum([len(spec.name) for spec in chunk.layout])
        return len(chunk.data) + _BYTES_PER_CHAR * names + _ITEM_BYTES * len(chunk.layout)
    if isinstance(chunk, bytes):
        return len(chunk)
    return len(chunk.encode()) if isinstance(chunk, str) else _BYTES_PER_CHAR * checked_cost(chunk)


async def _send_or_halve(send: Send, inputs: list[StepInput]) -> list[StepResult]:
    """Send a request, in halves if the states that answer it would be too large together."""
    try:
        return await send(inputs)
    except TooLarge:
        if not (half := len(inputs) // 2):
            raise
    return await _send_or_halve(send, inputs[:half]) + await _send_or_halve(send, inputs[half:])


async def _step_in_pieces(send: Send, whole: StepInput) -> StepResult:
    """Answer a chunk that is too large for a message with a step for each piece of it."""
    chunk: Any = whole.chunk
    per_cost = BYTES_PER_COST if isinstance(chunk, bytes) else _BYTES_PER_CHAR
    *pieces, last = split(chunk, _PIECE_BYTES // per_cost)
    steps = [StepInput(piece, audio=whole.audio) for piece in pieces] + [whole._replace(chunk=last)]
    finals: list[Any] = []
    state = whole.state
    for one in steps:
        (answer,) = await send([one._replace(state=state)])
        if answer.error:
            return failed(whole, answer.error)
        finals += answer.final
        state = answer.state
    return answer._replace(final=finals)
