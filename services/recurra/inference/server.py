"""One server process: load the models, listen, and stop cleanly on a signal."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from recurra.catalog.catalog import Catalog
from recurra.core.errors import RecurraError, SetupError
from recurra.core.limits import MAX_MESSAGE_BYTES, Limits
from recurra.inference.driver import Driver
from recurra.inference.service import SERVICE, handlers
from recurra.runtime.device import Device
from recurra.store.folder import Store

_log = logging.getLogger(__name__)
_GRACE_S = 3.0
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


@dataclass(frozen=True)
class Settings:
    store: str
    address: str  # held by `port.claim`
    device: Device
    limits: Limits
    int8: bool = True


def run(settings: Settings, on_ready: Callable[[], None]) -> None:
    """Serve until SIGINT or SIGTERM."""
    catalog = Catalog(Store(settings.store), settings.device, settings.limits, int8=settings.int8)
    for name in catalog.store.names():
        try:
            info = catalog.get(name).info
            _log.info(
                "loaded %s: %s, %s on %s", info.reference, info.task, info.precision, info.device
            )
        except SetupError:
            raise
        except RecurraError as error:
            _log.error("not serving %s: %s", name, error)
    # Results are many small containers with no cycles. Tracing them so often is wasted work.
    gc.freeze()
    gc.set_threshold(50_000)
    # A message passes through three of gRPC's threads. Under this policy, which they inherit, one
    # that wakes another is not pushed off the CPU by it. That saves a quarter of a message's cost.
    with suppress(AttributeError, OSError):  # not Linux, or not allowed
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    uvloop.run(_serve(settings, catalog, on_ready))


async def _serve(settings: Settings, catalog: Catalog, on_ready: Callable[[], None]) -> None:
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 1),  # `port.claim` keeps other servers out
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            # Clients may ping a quiet stream as they like, and we find the ones that vanish.
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.keepalive_time_ms", 60_000),
            # Left on, the probe grows each call's receive buffer without a useful bound.
            ("grpc.http2.bdp_probe", 0),
            # Admission is ours. gRPC would cancel a burst of over 1,000 new calls.
            ("grpc.server.max_pending_requests", settings.limits.max_calls + 1000),
            ("grpc.server.max_pending_requests_hard_limit", settings.limits.max_calls + 3000),
        ]
    )
    driver, checker = Driver(catalog), health.aio.HealthServicer()
    server.add_generic_rpc_handlers([handlers(driver)])
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection(
        [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    await checker.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    try:
        server.add_insecure_port(settings.address)
    except RuntimeError as error:
        raise SetupError(f"cannot listen on {settings.address}") from error

    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    await server.start()
    expiry = asyncio.create_task(driver.expire_forever())
    on_ready()
    await stopping.wait()
    expiry.cancel()
    await checker.enter_graceful_shutdown()
    driver.shut_down()
    await server.stop(_GRACE_S)
