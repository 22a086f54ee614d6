"""`recurra bench`: measure a served model's throughput and latency under load."""

import re
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import asdict, replace
from enum import StrEnum
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from recurra.cli import options
from recurra.core.errors import BadInput
from recurra.core.recording import Allowance, AudioFormat, Recording
from recurra.io.files import UTF_8

if TYPE_CHECKING:
    from recurra.kinds.chunks import Data

_MAX_INPUTS = 100_000


class Transport(StrEnum):
    """Which gRPC call carries the load."""

    multiplex = "multiplex"
    calls = "calls"
    predict = "predict"


def command(
    name: options.Name,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Inputs, as for `predict`.")],
    streams: Annotated[int, typer.Option(min=1, help="How many run at once.")] = 64,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to measure.")] = 10.0,
    chunk: Annotated[
        str, typer.Option(metavar="N|N-M", help="Words in a chunk, or tenths of a second of audio.")
    ] = "1",
    via: Annotated[
        Transport,
        typer.Option(
            help="multiplex shares a few calls among the streams, as the client does; calls makes "
            "a streaming call for each; predict makes a unary call for each chunk."
        ),
    ] = Transport.multiplex,
    flush: Annotated[bool, typer.Option(help="End the sentence after each input.")] = True,
    encoding: options.Encoding = UTF_8,
    as_json: options.Json = False,
    store: options.Models = options.DEFAULT_STORE,
    server: options.Server = None,
    device: options.Device = "auto",
) -> None:
    """Load-test a model, and report its rate and latency. Without --server, start a server.

    An item is a word, a second of audio, or else a whole chunk: a tree, a graph, an image or rows.
    """
    if sys.platform == "win32":  # which has no uvloop
        from asyncio import run as run_loop
    else:
        from uvloop import run as run_loop

    from recurra import tasks
    from recurra.client import Client, load
    from recurra.kinds.chunks import FLUSH
    from recurra.kinds.objects import json_line
    from recurra.kinds.tensors import TENSORS
    from recurra.recipes.base import check_recipe

    sizes = re.fullmatch(r"([1-9]\d*)(?:-([1-9]\d*))?", chunk)
    if not sizes or int(sizes[1]) > int(sizes[2] or sizes[1]):
        raise BadInput(f"--chunk takes a number or a range such as 1-15, not {chunk!r}")
    with _address(server, store, device, streams) as address:
        with Client(address) as client:
            info = client.model(name)
        task = tasks.get(info.task)
        recipe = check_recipe(task.recipe_class, {**info.recipe, "encoding": encoding})
        audio, size = None, len
        if (file_chunks := task.read_chunks(file, recipe)) is not None:
            chunks = islice((c for c in file_chunks if c is not FLUSH), _MAX_INPUTS)
            flush_each = task.input_kind is not TENSORS  # a flush would reset a series
            pieces, size = [(c, flush_each) for c in chunks if c], lambda _: 1
        else:
            inputs = islice(task.read_inputs(file, recipe), _MAX_INPUTS)
            sentences, audio = _as_words_or_samples([item.load() for item in inputs])
            unit = audio.rate // 10 * audio.frame_bytes if audio else 1
            fewest, most = int(sizes[1]) * unit, int(sizes[2] or sizes[1]) * unit
            pieces = load.cut(sentences, fewest, most, flush)
        if not pieces:
            raise BadInput(f"{file} has nothing to send")

        async def run() -> load.Measured:
            """Open the streams, and time each as it sends a chunk and waits for the answer."""
            async with AsyncExitStack() as stack:
                exchanges = await load.WAYS[via](stack, address, info.reference, streams, audio)
                return await load.measure(exchanges, pieces, seconds, size=size)

        result = run_loop(run())
    if audio:
        unit = audio.rate * audio.frame_bytes
        result = replace(result, items=result.items // unit, items_per_s=result.items_per_s / unit)
    if as_json:
        print(json_line({**asdict(result), "streams": streams, "model": info.reference}))
    else:
        print(
            f"{result.items_per_s:,.0f} items/s, "
            f"p50 {result.p50_ms:.2f} ms, p99 {result.p99_ms:.2f} ms"
        )


def _as_words_or_samples(inputs: list["Data"]) -> tuple[list[Any], AudioFormat | None]:
    """Split text into words, or decode the first recording and give its format.

    Other inputs pass through unchanged.
    """
    from recurra.kinds.audio import Audio

    if inputs and isinstance(inputs[0], Audio):
        recording = Recording(inputs[0], Allowance())
        return [b"".join(recording.blocks())], recording.format
    return [data.split() if isinstance(data, str) else data for data in inputs], None


@contextmanager
def _address(server: str | None, store: str, device: str, streams: int) -> Iterator[str]:
    """Yield the given server's address, or that of one that runs for the length of the block."""
    if server is not None:
        yield server
        return
    from recurra.core.limits import Limits
    from recurra.hosting import port
    from recurra.inference import workers
    from recurra.inference.server import Settings
    from recurra.runtime.device import choose_device

    limits = Limits(max_streams=streams, max_calls=streams + 8)
    with (
        port.claim("127.0.0.1:0") as address,
        workers.running(Settings(store, address, choose_device(device), limits), 1),
    ):
        yield address
