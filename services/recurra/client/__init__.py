"""The Python client. It needs neither torch nor ONNX Runtime. See `docs/client.md`."""

from recurra.client import errors
from recurra.client.aio import AsyncClient, AsyncStream
from recurra.client.sync import Client, Stream
from recurra.client.trainer import Trainer
from recurra.core.audio import Audio, AudioFormat
from recurra.core.chunks import FLUSH
from recurra.core.decoding import Decoding
from recurra.core.errors import RecurraError
from recurra.core.image import Image
from recurra.core.jobs import Job, JobSpec, JobState
from recurra.core.results import (
    Alternative,
    Boundary,
    ModelInfo,
    Passage,
    Result,
    Span,
    Token,
    Update,
    Utterance,
    Verdict,
    Word,
)
from recurra.core.tensors import Tensors

__all__ = [
    "FLUSH",
    "Alternative",
    "AsyncClient",
    "AsyncStream",
    "Audio",
    "AudioFormat",
    "Boundary",
    "Client",
    "Decoding",
    "Image",
    "Job",
    "JobSpec",
    "JobState",
    "ModelInfo",
    "Passage",
    "RecurraError",
    "Result",
    "Span",
    "Stream",
    "Tensors",
    "Token",
    "Trainer",
    "Update",
    "Utterance",
    "Verdict",
    "Word",
    "errors",
]
