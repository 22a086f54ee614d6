"""The clients of the inference and training services, and the types that they take and return.

They need only the base install: neither torch nor ONNX Runtime.
"""

from recurra.api.decoding import Decoding
from recurra.api.jobs import Job, JobSpec, JobState
from recurra.api.model_info import ModelInfo
from recurra.api.steps import StepInput, StepResult
from recurra.client import errors
from recurra.client.aio import AsyncClient, AsyncStream
from recurra.client.sync import Client, Stream
from recurra.client.trainer import Trainer
from recurra.core.errors import RecurraError
from recurra.kinds.audio import Audio, AudioFormat
from recurra.kinds.chunks import FLUSH
from recurra.kinds.image import Image
from recurra.kinds.passages import Alternative, Passage
from recurra.kinds.results import Result, Update
from recurra.kinds.tensors import Tensors
from recurra.kinds.tokens import Boundary, Span, Token
from recurra.kinds.utterances import Utterance, Word
from recurra.kinds.verdicts import Verdict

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
    "StepInput",
    "StepResult",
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
