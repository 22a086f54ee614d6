"""The engine on a GPU, beside PyTorch with cuDNN and stock ONNX Runtime. It needs no data.

A step takes one word's id for each stream from the host, and brings its label back.
"""

import argparse
import random
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial

import numpy as np
import onnx
import torch

from benchmarks import reference, report
from benchmarks.rounds import medians, run_async
from benchmarks.translation import BEAM, LENGTH, RECIPE, sized_translator
from recurra.api.config import StreamConfig
from recurra.catalog.loading import load_model
from recurra.catalog.local import predict_all
from recurra.client import Decoding, load
from recurra.core.errors import SetupError
from recurra.core.limits import Limits
from recurra.engine.engine import Engine
from recurra.engine.runners.step import StepRunner
from recurra.hosting import port
from recurra.inference import workers
from recurra.inference.server import Settings
from recurra.nn.attention import Memory
from recurra.runtime.device import Device, choose_device
from recurra.runtime.loader import Loader
from recurra.runtime.session import Graph
from recurra.text.subwords import END
from recurra.training.bundle import export_bundle

LIMITS = Limits()


def rate(work, items, seconds):
    """Call `work`, which handles `items` items, for `seconds`, and return the items a second."""
    for _ in range(3):
        work()
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        work()
        count += items
    return {"a second": count / elapsed}


def steps(bundle, device, count):
    """Return each system's function for one step of `count` streams.

    The streams' rows are scattered through a table of states, as in a server.
    """
    model, words = load_model("m", 1, bundle, device, LIMITS), reference.text(count)
    ids = np.random.default_rng(0).integers(2, 20_000, (count, 1), np.int32)
    rows = random.Random(0).sample([model.arena.allocate() for _ in range(count)], count)
    runner = StepRunner(Loader(bundle, device).graph("step", one_step=True), ["label"])

    def ours():
        _, state = runner.run(ids, [1] * count, model.arena.gather(rows))
        model.arena.commit(rows, state)

    engine = Engine(LIMITS)
    call = engine.start_call()
    streams = [engine.open(call, number, model, StreamConfig()) for number in range(count)]

    def ours_from_words():
        for stream, word in zip(streams, words, strict=True):
            engine.feed(stream, [word])
        while engine.has_work:
            engine.step()
            while call.outbox:
                engine.collect(call)

    stock = Graph(onnx.load_from_string(bundle.files["step.onnx"]), device)
    on_host = np.zeros((count + 1, runner.state_size), np.float32)

    def stock_runtime():
        feed = {"x": ids[None], "state": on_host[rows]}
        _, on_host[rows] = stock.run(["label", "next_state"], feed)

    layers = torch.nn.Embedding(20_002, 128), torch.nn.LSTM(128, 256, 2), torch.nn.Linear(256, 17)
    embed, lstm, head = (layer.to(device.name) for layer in layers)
    table = torch.zeros(2, 2, count + 1, 256, device=device.name)

    @torch.inference_mode()
    def pytorch():
        x, at = (torch.from_numpy(a).to(device.name) for a in (ids.T, np.array(rows)))
        y, state = lstm(embed(x), tuple(table[:, :, at].contiguous()))
        table[:, :, at] = torch.stack(state)
        head(y).argmax(-1).cpu()

    return {
        "Recurra": ours,
        "Recurra, from words to tokens": ours_from_words,
        "PyTorch": pytorch,
        "ONNX Runtime, state on the host": stock_runtime,
    }


@torch.inference_mode()
def pytorch_search(trainable, lines, beam, length):
    """Translate the lines by batched beam search in PyTorch, staying on the device until the
    end."""
    network, count = trainable.network, len(lines)
    device = network.decoder.head.bias.device
    sources = torch.tensor([[*trainable.source.encode(line), END] for line in lines]).T.to(device)
    state, memory = network.encode(sources, torch.full((count,), length, device=device))
    state, memory = (
        state.repeat_interleave(beam, 0),
        Memory(*(t.repeat_interleave(beam, 0) for t in memory[:3])),
    )
    ids, totals = (
        torch.full((1, count * beam), END, device=device),
        torch.zeros(count, beam, device=device),
    )
    totals[:, 1:] = -1e9
    firsts = torch.arange(count, device=device)[:, None] * beam
    for _ in range(length):
        y, state = network.decoder(ids[-1:], state, memory)
        scores = network.decoder.head(y[0]).log_softmax(-1)
        totals, best = (scores + totals.view(-1, 1)).view(count, -1).topk(beam)
        parents = (firsts + best // scores.shape[1]).flatten()
        ids, state = (
            torch.cat([ids[:, parents], (best % scores.shape[1]).view(1, -1)]),
            state[parents],
        )
    return [trainable.target.decode(one) for one in ids[1:, ::beam].T.tolist()]


def search(device, options):
    """Yield tables of sentences translated a second, by Recurra and by PyTorch."""
    trainable, lines = sized_translator()
    trainable.network.decoder.head.bias.data[END] = -100  # no output ends early
    model = load_model("m", 1, export_bundle("translate", trainable, RECIPE), device, LIMITS)
    trainable.network.to(device.name)
    ours = partial(predict_all, Engine(LIMITS), model, decoding=Decoding(BEAM, 0, LENGTH))
    sides = {
        "Recurra": ours,
        "PyTorch": partial(pytorch_search, trainable, beam=BEAM, length=LENGTH),
    }
    for count in (1, 64):
        timings = {
            name: partial(rate, partial(side, lines[:count]), count, options.seconds)
            for name, side in sides.items()
        }
        yield f"Sentences, {count} at once", medians(options.rounds, timings)


def through_grpc(store, device, options):
    """Measure tokens a second and latency through a real server on the device."""
    pieces = load.cut([reference.text()], 1, 1, False)

    async def measure(count):
        async with AsyncExitStack() as stack:
            exchanges = await load.multiplexed(stack, address, reference.NAME, count)
            result = await load.measure(exchanges, pieces, options.seconds)
        return {"a second": result.items_per_s, "p99 ms": result.p99_ms}

    with (
        port.claim("127.0.0.1:0") as address,
        workers.running(Settings(store, address, device, LIMITS), 1),
    ):
        return {f"{count} streams": run_async(measure(count)) for count in options.streams}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 256, 4096])
    parser.add_argument(
        "--rehearse", action="store_true", help="on the CPU; its figures mean nothing"
    )
    options = parser.parse_args()
    try:
        device = Device(io_binding=True) if options.rehearse else choose_device("cuda")
    except SetupError as error:
        sys.exit(f"error: {error}")
    print(f"On {'the CPU' if options.rehearse else torch.cuda.get_device_name()}\n")
    with tempfile.TemporaryDirectory() as store:
        bundle = reference.publish(store)
        for count in options.streams:
            sides = {
                name: partial(rate, work, count, options.seconds)
                for name, work in steps(bundle, device, count).items()
            }
            print(
                report.table(f"Steps, {count} streams", medians(options.rounds, sides)), flush=True
            )
        print(report.table("Tokens through gRPC", through_grpc(store, device, options)), flush=True)
    for title, rows in search(device, options):
        print(report.table(title, rows), flush=True)


if __name__ == "__main__":
    main()
