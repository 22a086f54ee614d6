"""Between requests and protobuf messages, in both directions. Also a model's description."""

import json
from typing import Any

from recurra.api.config import StreamConfig
from recurra.api.decoding import MODELS_CHOICE, Decoding
from recurra.api.model_info import ModelInfo
from recurra.core.errors import BadInput
from recurra.kinds.audio import SAMPLE_BYTES, Audio, AudioFormat
from recurra.kinds.chunks import Data
from recurra.kinds.image import Image
from recurra.kinds.results import Progress
from recurra.kinds.tensors import Tensors
from recurra.v1 import inference_pb2 as pb
from recurra.wire.tensors import checked, read_tensors, write_tensors

_SCALARS = ("name", "version", "task", "credit", "license", "device", "precision", "problem")
_ENCODINGS = {pb.Encoding.Value(f"ENCODING_{name.upper()}"): name for name in SAMPLE_BYTES}


def write_input(data: Data, field: Any) -> None:
    if isinstance(data, str):
        field.add(text=data)
    elif isinstance(data, Tensors):
        write_tensors(data, field.add().tensors)
    elif isinstance(data, Image):
        field.add(image=data.data)
    elif isinstance(data, Audio):
        field.add(audio=pb.Audio(data=data.data, format=_write_format(data.format)))
    else:
        field.add(words={"words": data})


def read_input(message: pb.Input) -> Data:
    kind = message.WhichOneof("data")
    if kind is None:
        raise BadInput("an input has none of `text`, `words`, `audio`, `image` and `tensors`")
    if kind == "image":
        return Image(message.image)
    if kind == "tensors":
        return checked(read_tensors(message.tensors))
    if kind == "audio":
        audio = message.audio
        return Audio(audio.data, _read_format(audio.format) if audio.HasField("format") else None)
    return message.text if kind == "text" else message.words.words[:]


def _write_format(form: AudioFormat | None) -> pb.AudioFormat | None:
    if form is None:
        return None
    encoding = next(number for number, name in _ENCODINGS.items() if name == form.encoding)
    return pb.AudioFormat(encoding=encoding, sample_rate_hz=form.rate, channels=form.channels)


def _read_format(message: pb.AudioFormat) -> AudioFormat:
    if message.encoding not in _ENCODINGS:
        raise BadInput(
            f"the audio's `encoding` must be one of: {', '.join(pb.Encoding.keys()[1:])}"
        )
    return AudioFormat(message.sample_rate_hz, _ENCODINGS[message.encoding], message.channels or 1)


def write_decoding(decoding: Decoding) -> pb.Decoding | None:
    return None if decoding == MODELS_CHOICE else pb.Decoding(**decoding.checked()._asdict())


def read_decoding(holder: pb.PredictRequest | pb.StreamConfig) -> Decoding:
    if not holder.HasField("decoding"):
        return MODELS_CHOICE
    given: dict[str, Any] = {
        field.name: tuple(value) if field.is_repeated else value
        for field, value in holder.decoding.ListFields()
    }
    return Decoding(**given)


def write_config(model: str, config: StreamConfig) -> pb.StreamConfig:
    return pb.StreamConfig(
        model=model,
        finals_only=config.finals_only,
        decoding=write_decoding(config.decoding),
        audio=_write_format(config.audio),
        resumable=config.resumable,
    )


def read_config(message: pb.StreamConfig) -> StreamConfig:
    audio = _read_format(message.audio) if message.HasField("audio") else None
    return StreamConfig(
        message.finals_only, read_decoding(message), audio, message.resumable
    ).checked()


def read_progress(resume: pb.Resume) -> Progress | None:
    if not resume.HasField("progress"):
        return None
    return Progress._make(getattr(resume.progress, name) for name in Progress._fields)


def write_info(info: ModelInfo) -> pb.ModelInfo:
    scalars = {name: getattr(info, name) for name in _SCALARS}
    recipe = json.dumps(info.recipe)
    return pb.ModelInfo(**scalars, scores=info.scores, labels=info.labels, recipe_json=recipe)


def read_info(message: pb.ModelInfo) -> ModelInfo:
    scalars = {name: getattr(message, name) for name in _SCALARS}
    recipe = json.loads(message.recipe_json)
    return ModelInfo(
        **scalars, scores=dict(message.scores), labels=message.labels[:], recipe=recipe
    )
