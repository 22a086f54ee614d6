"""`recurra bench`."""

import re
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import asdict
from enum import StrEnum
from itertools import islice
from typing import Annotated

import typer

from recurra.cli import options
from recurra.core.errors import BadInput

_MAX_INPUTS = 100_000


class Way(StrEnum):
    multiplex = "multiplex"
    calls = "calls"
    predict = "predict"


def command(
    name: options.Name,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Inputs, as for `predict`.")],
    streams: Annotated[int, typer.Option(min=1, help="How many run at once.")] = 64,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to measure.")] = 10.0,
    chunk: Annotated[str, typer.Option(metavar="N|N-M", help="Words in a chunk.")] = "1",
    via: Annotated[
        Way, typer.Option(help="The client's streams, a StreamText call each, or Predict calls.")
    ] = Way.multiplex,
    flush: Annotated[bool, typer.Option(help="End the sentence after each input.")] = True,
    as_json: options.Json = False,
    store: options.Models = options.DEFAULT_STORE,
    server: options.Server = None,
    device: options.Device = options.DeviceChoice.auto,
) -> None:
    """Load a served model and report its rate and latency. Without --server, starts one."""
    import uvloop

    from recurra import tasks
    from recurra.cli.output import json_line
    from recurra.client import Client, load
    from recurra.tasks.recipe import check_recipe

    sizes = re.fullmatch(r"([1-9]\d*)(?:-([1-9]\d*))?", chunk)
    if not sizes or int(sizes[1]) > int(sizes[2] or sizes[1]):
        raise BadInput(f"--chunk takes a number or a range such as 1-15, not {chunk!r}")
    with _address(server, store, device, streams) as address:
        with Client(address) as client:
            info = client.model(name)
        data = tasks.data_side(info.task)
        inputs = islice(data.read_inputs(file, check_recipe(data.RECIPE, info.recipe)), _MAX_INPUTS)
        sentences = [
            item.data.split() if isinstance(item.data, str) else item.data for item in inputs
        ]
        pieces = load.cut(sentences, int(sizes[1]), int(sizes[2] or sizes[1]), flush)
        if not pieces:
            raise BadInput(f"{file} has nothing to send")

        async def run() -> load.Measured:
            async with AsyncExitStack() as stack:
                exchanges = await load.WAYS[via](stack, address, info.reference, streams)
                return await load.measure(exchanges, pieces, seconds)

        result = uvloop.run(run())
    if as_json:
        print(json_line({**asdict(result), "streams": streams, "model": info.reference}))
    else:
        print(
            f"{result.items_per_s:,.0f} items/s, "
            f"p50 {result.p50_ms:.2f} ms, p99 {result.p99_ms:.2f} ms"
        )


@contextmanager
def _address(server: str | None, store: str, device: str, streams: int) -> Iterator[str]:
    if server is not None:
        yield server
        return
    from recurra.core.limits import Limits
    from recurra.inference import port, workers
    from recurra.inference.server import Settings
    from recurra.runtime.device import choose_device

    limits = Limits(max_streams=streams, max_calls=streams + 8)
    with (
        port.claim("127.0.0.1:0") as address,
        workers.running(Settings(store, address, choose_device(device), limits), 1),
    ):
        yield address
