"""gRPC handlers that check the token, and turn our errors into statuses.

They stand in for the generated servicers, which answer a malformed request with UNKNOWN.
"""

import logging
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message import DecodeError, Message

from recurra.core.errors import BadInput, InternalError, RecurraError
from recurra.hosting.access import Access
from recurra.wire.status import status_of, trailers_of

if TYPE_CHECKING:
    from recurra.hosting.metrics import Metrics

Context = grpc.aio.ServicerContext[Any, Any]
Work = Callable[[Any, Context], Awaitable[Any]]

_log = logging.getLogger(__name__)


class Handlers:
    """The method handlers of one gRPC service."""

    def __init__(self, service: str, access: Access, metrics: "Metrics | None") -> None:
        self.service, self._access, self._metrics = service, access, metrics
        self._methods: dict[str, Any] = {}

    def unary(
        self, name: str, kind: type[Message], answer: Callable[[Any], Awaitable[Message]]
    ) -> None:
        """Register a unary method whose requests have the type `kind`."""
        timer = self._metrics and self._metrics.calls.labels(name)

        async def work(data: bytes, _: Context) -> bytes:
            started = perf_counter()
            response = (await answer(kind.FromString(data))).SerializeToString()
            if timer:
                timer.observe(perf_counter() - started)
            return response

        self._methods[name] = grpc.unary_unary_rpc_method_handler(self._guarded(work))

    def streaming(
        self, name: str, kind: type[Message], serve: Callable[[Context], Awaitable[None]]
    ) -> None:
        """Register a method that streams either way. `serve` reads messages and writes bytes."""
        work = self._guarded(lambda _, context: serve(context))
        self._methods[name] = grpc.stream_stream_rpc_method_handler(work, kind.FromString)

    def generic(self) -> grpc.GenericRpcHandler:
        """Return the registered methods in the form that a gRPC server takes."""
        return grpc.method_handlers_generic_handler(self.service, self._methods)

    def _guarded(self, work: Work) -> Any:
        """Wrap `work` so that it checks the token and turns errors into gRPC statuses."""
        access = self._access

        async def handler(request: Any, context: Context) -> Any:
            try:
                if access.token:
                    access.admit(context.invocation_metadata())
                return await work(request, context)
            except RecurraError as error:
                failure = error
            except DecodeError as error:
                failure = BadInput(str(error))
            except grpc.aio.BaseError:  # a write to a client that has gone
                return None
            except Exception:
                _log.exception("a call failed")
                failure = InternalError("the server failed on this call; see its log")
            code, detail = status_of(failure)
            if self._metrics:
                self._metrics.errors.labels(code.name).inc()
            return await context.abort(code, detail, trailers_of(failure))

        return handler
