"""`recurra console`: serves the web console."""

from typing import Annotated

import typer

from recurra.cli import options
from recurra.core.errors import SetupError
from recurra.core.limits import DEFAULT_ADDRESS, DEFAULT_TRAINER_ADDRESS


def command(
    listen: options.Listen = "127.0.0.1:8080",
    server: Annotated[
        str, options.option("HOST:PORT", "The inference service's address.")
    ] = DEFAULT_ADDRESS,
    trainer: Annotated[
        str, options.option("HOST:PORT", "The training service's address.")
    ] = DEFAULT_TRAINER_ADDRESS,
    hosts: Annotated[
        list[str] | None,
        options.repeatable("--host", "NAME", "Also accept requests for this host name."),
    ] = None,
    allow_anyone: Annotated[
        bool,
        typer.Option(
            "--allow-anyone",
            help="Allow an address that other machines can reach. There is no login.",
        ),
    ] = False,
) -> None:
    """Serve a web page that shows models and jobs, and lets you try each model."""
    import ipaddress

    from aiohttp import web

    from recurra.console.app import make_app
    from recurra.hosting import port

    with port.listen(listen) as listener:
        address = port.address_of(listener)
        host, _ = port.split(address)
        if not (ipaddress.ip_address(host).is_loopback or allow_anyone):
            raise SetupError(
                f"other machines can reach {address}, and the console has no login; pass "
                "--allow-anyone if something else keeps them out"
            )
        # To a browser 0.0.0.0 is this machine, and some let any site reach it.
        own = [] if ipaddress.ip_address(host).is_unspecified else [address.rpartition(":")[0]]
        web.run_app(
            make_app(server, trainer, [*own, *(hosts or ())]),
            sock=listener,
            print=lambda _: options.announcer(f"http://{address}")(),
            access_log=None,
            shutdown_timeout=1,
            handler_cancellation=True,  # or requests to a hung server would pile up
        )
