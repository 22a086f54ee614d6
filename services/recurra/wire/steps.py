"""The inputs and answers of `Step` in protobuf."""

from collections.abc import Iterable
from typing import Any

from recurra.api.decoding import Decoding
from recurra.api.steps import StepInput, StepResult
from recurra.kinds.results import Result
from recurra.kinds.tensors import Tensors
from recurra.v1 import inference_pb2 as pb
from recurra.wire.messages import read_format, write_decoding, write_format
from recurra.wire.results import read_result, write_result
from recurra.wire.status import error_of, status_of
from recurra.wire.tensors import checked, read_tensors, write_tensors


def write_step_request(
    model: str, inputs: Iterable[StepInput], decoding: Decoding
) -> pb.StepRequest:
    """Convert valid inputs to a request."""
    request = pb.StepRequest(model=model, decoding=write_decoding(decoding))
    add = request.inputs.add
    for chunk, state, flush, close, audio in inputs:
        message = add(state=state, flush=flush, close=close, audio=write_format(audio))
        if isinstance(chunk, str):
            message.text = chunk
        elif isinstance(chunk, Tensors):
            write_tensors(chunk, message.tensors)
        elif isinstance(chunk, bytes):
            message.data = chunk
        elif isinstance(chunk, list):
            message.words.CopyFrom(pb.Words(words=chunk))
    return request


def read_step_input(message: pb.StepInput) -> StepInput:
    """Read one key's input from a client."""
    chunk: Any = None
    if (name := message.WhichOneof("chunk")) == "tensors":
        chunk = checked(read_tensors(message.tensors))
    elif name == "words":
        chunk = message.words.words[:]
    elif name:
        chunk = getattr(message, name)
    audio = read_format(message.audio) if message.HasField("audio") else None
    return StepInput(chunk, message.state, message.flush, message.close, audio)


def write_step_result(answer: StepResult, field: Any, spans: bool) -> None:
    """Append one key's answer to a response's `outputs`, with its entities if `spans` is set."""
    message = field.add(state=answer.state, model=answer.model)
    if answer.error:
        status, message.failure.message = status_of(answer.error)
        message.failure.code = status.value[0]
    else:
        write_result(Result(answer.final), message.result, spans)


def read_step_result(message: pb.StepOutput) -> StepResult:
    """Read one key's answer."""
    state = message.state or None
    if message.HasField("failure"):
        return StepResult([], state, "", error_of(message.failure.code, message.failure.message))
    return StepResult(read_result(message.result).items, state, message.model)
