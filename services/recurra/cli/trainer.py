"""`recurra trainer`: runs the training service."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from recurra.cli import options
from recurra.core.errors import BadInput
from recurra.core.limits import DEFAULT_TRAINER_ADDRESS


def command(
    listen: options.Listen = DEFAULT_TRAINER_ADDRESS,
    store: options.Models = options.DEFAULT_STORE,
    state: Annotated[
        Path, options.option("DIR", "The folder for the queue, uploads and checkpoints.")
    ] = Path(".recurra/trainer"),
    data: Annotated[
        Path | None, options.option("DIR", "A folder of files that jobs may read with no upload.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="How many jobs run at once.")] = 1,
    max_upload_gb: Annotated[
        float, typer.Option(min=0, max=1e6, help="The largest upload, in gigabytes.")
    ] = 20.0,
    device: options.Device = "auto",
    metrics: options.Metrics = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    allow_anyone: options.AllowAnyone = False,
) -> None:
    """Take training jobs over gRPC. Prints the address once it is ready.

    RECURRA_TRAINING_TOKEN sets the token that callers need.
    """
    from recurra.hosting import port
    from recurra.hosting.access import Access
    from recurra.hosting.logs import start_logging
    from recurra.training.service import server
    from recurra.training.service.settings import Settings
    from recurra.wire.tokens import TRAINING_TOKEN

    if find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")
    if data and not data.is_dir():
        raise BadInput(f"the data folder {data} does not exist")
    settings = Settings(
        store=store if "://" in store else str(Path(store).resolve()),
        state=state.resolve(),
        data=data and data.resolve(),
        device=device,
        jobs_at_once=jobs,
        max_upload_bytes=int(max_upload_gb * 1e9),
    )
    start_logging()
    with port.claim(listen) as address:
        access = Access.for_service(TRAINING_TOKEN, address, allow_anyone, tls_cert, tls_key)
        server.run(settings, address, access, metrics, options.announcer(address))
