"""`recurra serve`: runs the inference service."""

from contextlib import nullcontext
from typing import Annotated

import typer

from recurra.cli import options
from recurra.core.errors import BadInput
from recurra.core.limits import DEFAULT_ADDRESS, Limits


def command(
    listen: options.Listen = DEFAULT_ADDRESS,
    http: Annotated[
        str | None, options.option("HOST:PORT", "Also serve HTTP and WebSockets here.")
    ] = None,
    origins: Annotated[
        list[str] | None,
        options.repeatable("--allow-origin", "ORIGIN", "Let this site's pages call the HTTP API."),
    ] = None,
    hosts: Annotated[
        list[str] | None,
        options.repeatable(
            "--allow-host", "NAME", "Answer HTTP requests for this host name, and for localhost."
        ),
    ] = None,
    store: options.Models = options.DEFAULT_STORE,
    device: options.Device = "auto",
    workers: Annotated[
        int, typer.Option(min=1, help="Worker processes, which share the port.")
    ] = 1,
    threads: Annotated[
        int,
        typer.Option(min=1, help="ONNX Runtime threads for each worker. Only large models gain."),
    ] = 1,
    max_streams: Annotated[
        int, typer.Option(min=1, help="The most open streams for each worker.")
    ] = Limits.max_streams,
    max_predict_inputs: Annotated[
        int, typer.Option(min=1, help="The most Predict inputs in progress for each worker.")
    ] = Limits.max_predict_inputs,
    max_calls: Annotated[
        int, typer.Option(min=1, help="The most open calls and HTTP requests for each worker.")
    ] = Limits.max_calls,
    idle_timeout_s: Annotated[
        float, typer.Option(min=0.1, help="End a stream that is idle for this many seconds.")
    ] = Limits.idle_timeout_s,
    max_call_age_s: Annotated[
        float,
        typer.Option(min=0.1, help="Ask a client to reconnect after this many seconds."),
    ] = Limits.max_call_age_s,
    poll_s: Annotated[
        float, typer.Option(min=0.05, help="Seconds between checks for new model versions.")
    ] = 2.0,
    unload_after_s: Annotated[
        float,
        typer.Option(min=0, help="Unload a version that is not live after this many idle seconds."),
    ] = 60.0,
    float_only: options.Float = False,
    metrics: options.Metrics = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    allow_anyone: options.AllowAnyone = False,
) -> None:
    """Serve every model of the store over gRPC, and with --http over HTTP too.

    Prints the address once it is ready. RECURRA_INFERENCE_TOKEN sets the token that callers need.
    """
    from recurra.hosting import port
    from recurra.hosting.access import Access
    from recurra.hosting.logs import start_logging
    from recurra.inference import server
    from recurra.inference.workers import supervise
    from recurra.runtime.device import choose_device
    from recurra.store.store import Store
    from recurra.wire.tokens import INFERENCE_TOKEN

    if not Store(store).backend.exists():
        raise BadInput(f"the store {store} does not exist; name one with --models")
    if (origins or hosts) and not http:
        raise BadInput("--allow-origin and --allow-host need --http")
    start_logging()
    with port.claim(listen) as address, port.claim(http) if http else nullcontext() as http_address:
        access = Access.for_service(INFERENCE_TOKEN, address, allow_anyone, tls_cert, tls_key)
        http_settings = None
        if http_address:
            from recurra.web.origins import OriginPolicy

            access.check_exposure(INFERENCE_TOKEN, http_address, allow_anyone)
            policy = OriginPolicy.for_address(http_address, hosts or (), origins or ())
            http_settings = server.HttpSettings(http_address, policy)

        def announce() -> None:
            options.announcer(address)()
            if http_address:
                print(f"http listening on {http_address}", flush=True)

        settings = server.Settings(
            store,
            address,
            choose_device(device, threads),
            Limits(
                max_streams=max_streams,
                max_predict_inputs=max_predict_inputs,
                max_calls=max_calls,
                idle_timeout_s=idle_timeout_s,
                max_call_age_s=max_call_age_s,
            ),
            int8=not float_only,
            access=access,
            metrics=metrics,
            poll_s=poll_s,
            unload_after_s=unload_after_s,
            http=http_settings,
        )
        if workers == 1:
            server.run(settings, announce)
        else:
            supervise(settings, workers, announce)
