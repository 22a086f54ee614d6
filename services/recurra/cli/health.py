"""`recurra health`: a readiness probe for either service."""

from typing import Annotated, Any

import typer

from recurra.core.errors import Unavailable
from recurra.core.limits import DEFAULT_ADDRESS


def command(
    server: Annotated[
        str, typer.Argument(metavar="[HOST:PORT]", help="The address to check.")
    ] = DEFAULT_ADDRESS,
) -> None:
    """Exit with 0 if an inference or training service is ready. It needs no token."""
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from recurra.client.endpoint import Endpoint

    endpoint = Endpoint(server, "", "", None)
    with endpoint.connect() as channel, endpoint.translating_errors():
        stub: Any = health_pb2_grpc.HealthStub(channel)
        answer = stub.Check(health_pb2.HealthCheckRequest(), timeout=3)
    if answer.status != answer.SERVING:
        raise Unavailable(f"{server} is shutting down")
