"""A gRPC server with standard health and reflection, which runs until SIGINT or SIGTERM."""

import asyncio
import logging
import math
import signal
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from recurra.core.limits import MAX_MESSAGE_BYTES, RECEIVE_WINDOW_BYTES
from recurra.hosting.access import Access
from recurra.hosting.handlers import Handlers

_log = logging.getLogger(__name__)
_GRACE_S = 8.0  # Docker kills a container 10 s after it asks it to stop
_NEVER_MS = 2**31 - 1  # gRPC reads this as no limit


async def host(
    services: Sequence[Handlers],
    address: str,
    access: Access,
    *,
    max_calls: int,
    chores: Sequence[Callable[[], Coroutine[Any, Any, None]]],
    on_ready: Callable[[], None],
    on_stop: Callable[[], None],
    max_connection_age_s: float = math.inf,
) -> None:
    """Serve `services` on `address`, which `port.claim` holds, and shut down gracefully.

    `chores` are background tasks that run as long as the server does; one that fails stops it.
    Health and reflection describe only the first service.

    After `max_connection_age_s`, a client is told to make its next calls on a new connection, which
    a load balancer may give to another replica. Its open calls go on for as long as they like.
    """
    main_service = services[0].service
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 1),  # `port.claim` keeps other servers out
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ("grpc.enable_channelz", 0),  # it counts every message, and nothing reads it
            # Clients may ping a quiet stream as they like, and we find the ones that vanish.
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.keepalive_time_ms", 60_000),
            ("grpc.max_connection_age_ms", math.ceil(min(1000 * max_connection_age_s, _NEVER_MS))),
            # The flow-control window is fixed, since the probe grows it without a useful bound.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", RECEIVE_WINDOW_BYTES),
            # The engine does admission control. gRPC would cancel a burst of over 1,000 calls.
            ("grpc.server.max_pending_requests", max_calls + 1000),
            ("grpc.server.max_pending_requests_hard_limit", max_calls + 3000),
        ]
    )
    checker = health.aio.HealthServicer()
    server.add_generic_rpc_handlers([one.generic() for one in services])
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection(
        [main_service, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    await checker.set(main_service, health_pb2.HealthCheckResponse.SERVING)
    access.listen(server, address)

    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    await server.start()
    tasks: list[asyncio.Task[Any]] = [asyncio.create_task(chore()) for chore in chores]
    tasks.append(asyncio.create_task(stopping.wait()))
    on_ready()
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    _log.info("stopping")
    for task in tasks:
        task.cancel()
    await checker.enter_graceful_shutdown()
    on_stop()
    await server.stop(_GRACE_S)
    await asyncio.wait(tasks)
    for task in done:
        task.result()
