"""`recurra serve`."""

import logging
from typing import Annotated

import typer

from recurra.cli import options
from recurra.core.errors import BadInput
from recurra.core.limits import DEFAULT_ADDRESS, Limits


def command(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes a free one.")
    ] = DEFAULT_ADDRESS,
    store: options.Models = options.DEFAULT_STORE,
    device: options.Device = options.DeviceChoice.auto,
    workers: Annotated[int, typer.Option(min=1, help="Processes that share the port.")] = 1,
    threads: Annotated[
        int, typer.Option(min=1, help="For each worker's graphs. Only large models gain.")
    ] = 1,
    max_streams: Annotated[
        int, typer.Option(min=1, help="Open streams, for each worker.")
    ] = Limits.max_streams,
    max_calls: Annotated[
        int, typer.Option(min=1, help="Open gRPC calls, for each worker.")
    ] = Limits.max_calls,
    idle_timeout_s: Annotated[
        float, typer.Option(min=0.1, help="A stream this quiet is ended.")
    ] = Limits.idle_timeout_s,
    float_only: options.Float = False,
) -> None:
    """Serve every model of the store over gRPC. Prints the address once it is ready."""
    from recurra.inference import port, server
    from recurra.inference.workers import supervise
    from recurra.runtime.device import choose_device
    from recurra.store.folder import Store

    if not Store(store).root.is_dir():
        raise BadInput(f"the store {store} is not a folder; name one with --models")
    logging.basicConfig(level=logging.INFO, format=server.LOG_FORMAT)
    limits = Limits(max_streams=max_streams, max_calls=max_calls, idle_timeout_s=idle_timeout_s)
    with port.claim(listen) as address:
        chosen = choose_device(device, threads)
        settings = server.Settings(store, address, chosen, limits, int8=not float_only)

        def announce() -> None:
            print(f"listening on {address}", flush=True)

        if workers == 1:
            server.run(settings, announce)
        else:
            supervise(settings, workers, announce)
