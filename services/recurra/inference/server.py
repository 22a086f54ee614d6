"""One inference process: load the models, listen, follow the store, and drain on a signal."""

import asyncio
import ctypes
import gc
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import uvloop

from recurra.catalog.catalog import Catalog
from recurra.core.errors import RecurraError
from recurra.core.limits import GC_THRESHOLD, Limits
from recurra.hosting.access import Access
from recurra.hosting.host import host
from recurra.inference import service
from recurra.inference.driver import Driver
from recurra.inference.open_inference import service as open_service
from recurra.runtime.device import Device
from recurra.store.store import Store

if TYPE_CHECKING:
    from recurra.web.origins import OriginPolicy

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HttpSettings:
    """Where a server listens for HTTP, and which web pages may call it."""

    address: str  # held by `port.claim`
    origins: "OriginPolicy"


@dataclass(frozen=True)
class Settings:
    """The configuration of an inference server, which all of its workers share."""

    store: str
    address: str  # held by `port.claim`
    device: Device
    limits: Limits
    int8: bool = True
    access: Access = field(default_factory=Access)
    metrics: str | None = None  # the metrics address; worker N adds N to its port
    poll_s: float = 2.0
    unload_after_s: float = 60.0
    http: HttpSettings | None = None


def run(settings: Settings, on_ready: Callable[[], None], worker: int = 0) -> None:
    """Serve until SIGINT or SIGTERM."""
    store = Store(settings.store)
    device = settings.device.for_worker(worker)
    reason = device.reason or "it was asked for"
    _log.info("starting", extra={"device": device.name, "reason": reason})
    catalog = Catalog(store, device, settings.limits, int8=settings.int8, serving=True)
    gc.freeze()  # before any model is loaded, since a frozen one could never be collected
    _refresh(catalog, settings)
    gc.set_threshold(GC_THRESHOLD)
    # A message passes through three of gRPC's threads. Under this policy, which they inherit, one
    # that wakes another is not pushed off the CPU by it. That saves a quarter of a message's cost.
    with suppress(AttributeError, OSError):  # not Linux, or not allowed
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    uvloop.run(_serve(settings, catalog, on_ready, worker))


async def _serve(
    settings: Settings, catalog: Catalog, on_ready: Callable[[], None], worker: int
) -> None:
    if settings.http:  # a slow import, so it comes before any port is opened
        from recurra.inference.http.listener import Listener
    driver, metrics = Driver(catalog), None
    if settings.metrics:
        from recurra.inference.metrics import InferenceMetrics

        driver.engine.observer = metrics = InferenceMetrics(settings.metrics, worker, driver)
    listener = None
    if settings.http:
        listener = Listener(driver, settings.access, settings.http.origins, metrics)
        await listener.start(settings.http.address)

    def drain() -> None:
        driver.drain()
        if listener:
            listener.stop()

    follow_store = partial(_follow_store, catalog, settings)
    await host(
        [side.handlers(driver, settings.access, metrics) for side in (service, open_service)],
        settings.address,
        settings.access,
        max_calls=settings.limits.max_calls,
        chores=[driver.expire_forever, driver.housekeep_forever, follow_store],
        on_ready=on_ready,
        max_connection_age_s=settings.limits.max_call_age_s,
        on_stop=drain,
    )
    if listener:
        await listener.stop()


def _refresh(catalog: Catalog, settings: Settings) -> None:
    """Update the catalog from the store, and give freed memory back to the system."""
    if catalog.refresh(settings.unload_after_s):
        # A model holds reference cycles, and loading one frees memory that glibc would keep.
        gc.collect()
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)


async def _follow_store(catalog: Catalog, settings: Settings) -> None:
    """Poll the store for ever. A failure is logged once, until its cause changes."""
    last_cause = ""
    while True:
        await asyncio.sleep(settings.poll_s)
        try:
            await asyncio.to_thread(_refresh, catalog, settings)
            last_cause = ""
        except (RecurraError, OSError, MemoryError) as error:  # the loaded models go on serving
            if str(error) != last_cause:
                _log.error("cannot follow the store", extra={"cause": (last_cause := str(error))})
