"""The Python client. It needs neither torch nor ONNX Runtime. See `docs/client.md`."""

from recurra.client.aio import AsyncClient, AsyncStream
from recurra.client.sync import Client, Stream
from recurra.core import errors
from recurra.core.chunks import FLUSH
from recurra.core.errors import RecurraError
from recurra.core.results import Boundary, ModelInfo, Result, Token, Update

__all__ = [
    "FLUSH",
    "AsyncClient",
    "AsyncStream",
    "Boundary",
    "Client",
    "ModelInfo",
    "RecurraError",
    "Result",
    "Stream",
    "Token",
    "Update",
    "errors",
]
