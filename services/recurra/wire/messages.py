"""Inputs, settings and models' descriptions in protobuf."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

from recurra.api.config import StreamConfig
from recurra.api.decoding import DEFAULT_DECODING, Decoding
from recurra.api.model_info import ModelInfo, Usage
from recurra.core.errors import BadInput
from recurra.kinds.audio import SAMPLE_BYTES, Audio, AudioFormat
from recurra.kinds.base import Progress
from recurra.kinds.chunks import Data, kind_of_input
from recurra.kinds.image import Image
from recurra.v1 import inference_pb2 as pb
from recurra.wire.tensors import checked, read_tensors, write_tensors

_SCALARS = (
    "name",
    "version",
    "task",
    "credit",
    "license",
    "device",
    "precision",
    "problem",
    "input_kind",
    "result_kind",
    "metric",
    "description",
)
_ENCODINGS = {pb.Encoding.Value(f"ENCODING_{name.upper()}"): name for name in SAMPLE_BYTES}


class _InputCodec(NamedTuple):
    """Converts one kind of whole input to and from the field of `Input` that has its name."""

    write: Callable[[Any, Any], object]  # appends it to a repeated `Input` field
    read: Callable[[Any], Data]  # takes the value of the kind's own field


def _write_audio(audio: Audio, field: Any) -> None:
    field.add(audio=pb.Audio(data=audio.data, format=write_format(audio.format)))


def _read_audio(audio: pb.Audio) -> Audio:
    return Audio(audio.data, read_format(audio.format) if audio.HasField("format") else None)


_INPUT_CODECS = {
    "text": _InputCodec(lambda text, field: field.add(text=text), str),
    "words": _InputCodec(
        lambda words, field: field.add(words={"words": words}), lambda m: m.words[:]
    ),
    "audio": _InputCodec(_write_audio, _read_audio),
    "image": _InputCodec(lambda image, field: field.add(image=image.data), Image),
    "tensors": _InputCodec(
        lambda tensors, field: write_tensors(tensors, field.add().tensors),
        lambda message: checked(read_tensors(message)),
    ),
}


def write_input(data: Data, field: Any) -> None:
    """Append a whole input to a request's `inputs`."""
    _INPUT_CODECS[kind_of_input(data).name].write(data, field)


def read_input(message: pb.Input) -> Data:
    """Read a whole input from a client."""
    name = message.WhichOneof("data")
    if name is None:
        raise BadInput("an input has none of `text`, `words`, `audio`, `image` and `tensors`")
    return _INPUT_CODECS[name].read(getattr(message, name))


def write_format(form: AudioFormat | None) -> pb.AudioFormat | None:
    """Convert an audio format, if there is one."""
    if form is None:
        return None
    encoding = next(number for number, name in _ENCODINGS.items() if name == form.encoding)
    return pb.AudioFormat(encoding=encoding, sample_rate_hz=form.rate, channels=form.channels)


def read_format(message: pb.AudioFormat) -> AudioFormat:
    """Read an audio format, of which only the encoding is validated."""
    if message.encoding not in _ENCODINGS:
        raise BadInput(
            f"the audio's `encoding` must be one of: {', '.join(pb.Encoding.keys()[1:])}"
        )
    return AudioFormat(message.sample_rate_hz, _ENCODINGS[message.encoding], message.channels or 1)


def write_decoding(decoding: Decoding) -> pb.Decoding | None:
    """Validate decoding settings and convert them, or return None if all are the defaults."""
    return None if decoding == DEFAULT_DECODING else pb.Decoding(**decoding.checked()._asdict())


def read_decoding(holder: pb.PredictRequest | pb.StepRequest | pb.StreamConfig) -> Decoding:
    """Read the decoding settings of a request or a stream, without validating them."""
    if not holder.HasField("decoding"):
        return DEFAULT_DECODING
    given: dict[str, Any] = {
        field.name: tuple(value) if field.is_repeated else value
        for field, value in holder.decoding.ListFields()
    }
    return Decoding(**given)


def write_config(model: str, config: StreamConfig) -> pb.StreamConfig:
    """Convert the settings with which to open a stream of `model`."""
    return pb.StreamConfig(
        model=model,
        finals_only=config.finals_only,
        decoding=write_decoding(config.decoding),
        audio=write_format(config.audio),
        resumable=config.resumable,
    )


def read_config(message: pb.StreamConfig) -> StreamConfig:
    """Read and validate a stream's settings."""
    audio = read_format(message.audio) if message.HasField("audio") else None
    resumable = message.resumable or message.cursors
    return StreamConfig(message.finals_only, read_decoding(message), audio, resumable).checked()


def write_resume(delivered: int, progress: Progress) -> pb.Resume:
    """Say how far a stream's finals have come, in a `Resume` that has no checkpoint yet."""
    return pb.Resume(delivered=delivered, progress=pb.Progress(**progress._asdict()))


def read_progress(resume: pb.Resume) -> Progress | None:
    """Read how far a resuming client's finals have come, if it says."""
    if not resume.HasField("progress"):
        return None
    return Progress._make(getattr(resume.progress, name) for name in Progress._fields)


def write_info(info: ModelInfo) -> pb.ModelInfo:
    """Convert a model's description to its message."""
    scalars = {name: getattr(info, name) for name in _SCALARS}
    recipe = json.dumps(info.recipe)
    tensors = [pb.TensorInput(name=name, dtype=dtype) for name, dtype in info.tensor_inputs.items()]
    return pb.ModelInfo(
        **scalars,
        scores=info.scores,
        labels=info.labels,
        recipe_json=recipe,
        tensor_inputs=tensors,
        usage=pb.Usage(**asdict(info.usage)),
    )


def read_info(message: pb.ModelInfo) -> ModelInfo:
    """Convert a message to a model's description."""
    scalars = {name: getattr(message, name) for name in _SCALARS}
    recipe = json.loads(message.recipe_json)
    return ModelInfo(
        **scalars,
        scores=dict(message.scores),
        labels=message.labels[:],
        recipe=recipe,
        tensor_inputs={one.name: one.dtype for one in message.tensor_inputs},
        usage=_read_usage(message.usage),
    )


def _read_usage(message: pb.Usage) -> Usage:
    return Usage(
        summary=message.summary,
        limits=tuple(message.limits),
        example=message.example,
        columns=tuple(message.columns),
        targets=tuple(message.targets),
        coverage=message.coverage,
    )
