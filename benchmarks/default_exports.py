"""PyTorch's default exports of an LSTM and a GRU, imported, against a plain onnxruntime loop."""

import sys
import tempfile
import warnings
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.imported import import_file
from benchmarks.in_process import EngineStreams, cpu_seconds_of, load_model
from benchmarks.processes import recurra_server
from benchmarks.rounds import medians
from benchmarks.streams import measure
from recurra.api.config import StreamConfig
from recurra.catalog.local import Local
from recurra.client import load

_STREAMS, _FEATURES, _HIDDEN, _LAYERS = 64, 80, 256, 2
_FRAMES = (1, 10)  # in a chunk
_COST, _LOOP = "cpu µs a chunk", "A plain onnxruntime loop"


def export(cell, frames, path):
    """Export `nn.LSTM` or `nn.GRU` for one stream, with no option beyond the inputs' names."""
    import torch

    torch.manual_seed(0)
    network = getattr(torch.nn, cell)(_FEATURES, _HIDDEN, _LAYERS).eval()
    h, c = torch.zeros(_LAYERS, 1, _HIDDEN), torch.zeros(_LAYERS, 1, _HIDDEN)
    state, names = ((h, c), ["x", "h", "c"]) if cell == "LSTM" else (h, ["x", "h"])
    with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
        example = torch.zeros(frames, 1, _FEATURES), state
        torch.onnx.export(network, example, path, input_names=names)


class PlainLoop:
    """Runs the file as it is, for one stream after another, and keeps each one's state."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._state_names = [one.name for one in self._session.get_inputs()[1:]]

    def run(self, chunks):
        """Return the outputs for [time, streams, frames, features], from zero state."""
        zeros = dict.fromkeys(self._state_names, np.zeros((_LAYERS, 1, _HIDDEN), np.float32))
        feeds, outputs = [zeros.copy() for _ in chunks[0]], []
        for each_stream in chunks:
            for feed, chunk in zip(feeds, each_stream, strict=True):
                feed["x"] = chunk[:, None]
                output, *state = self._session.run(None, feed)
                feed.update(zip(self._state_names, state, strict=True))
                outputs.append(output)
        return outputs


def _time_engine(model, chunks):
    with EngineStreams(model, _STREAMS, StreamConfig()) as streams:
        for each_stream in chunks:
            streams.advance([{"x": chunk} for chunk in each_stream])


def _largest_error(store, name, loop, chunks):
    """Return how far one stream's outputs are from the plain loop's."""
    updates = Local(store, device="cpu").stream(name, ({"x": each[0]} for each in chunks))
    got = [next(iter(one.arrays().values())) for update in updates for one in update.final]
    wanted = np.array(loop.run(chunks[:, :1]))
    return float(np.abs(np.reshape(got, wanted.shape) - wanted).max())


def _compare(cell, frames, options):
    rng = np.random.default_rng(0)
    count = max(10, round(200 * options.seconds / frames))
    chunks = rng.standard_normal((count, _STREAMS, frames, _FEATURES), np.float32)
    pieces = [([{"x": chunk}], False) for chunk in chunks[:, 0]]

    def in_process(work):
        return {_COST: 1e6 * cpu_seconds_of(partial(work, chunks)) / (count * _STREAMS)}

    def served(name):
        async def connect(stack):
            exchanges = await load.multiplexed(stack, address, name, _STREAMS)
            return [lambda piece, flush, send=send: send(piece[0], flush) for send in exchanges]

        return {_COST: measure(connect, pid, pieces, options.seconds)["cpu_us"]}

    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        file, sample, store = (Path(work) / name for name in ("model.onnx", "x.npz", "models"))
        export(cell, frames, file)
        np.savez(sample, x=rng.standard_normal((50, frames, _FEATURES), np.float32))
        import_file(file, "plain", store, "--state", "auto")
        import_file(file, "sampled", store, "--state", "auto", "--sample", sample)
        address, pid = stack.enter_context(recurra_server(store))
        loop = PlainLoop(file)
        sides, errors = {_LOOP: partial(in_process, loop.run)}, {}
        for name, flag in (("plain", "no sample"), ("sampled", "--sample")):
            model = load_model(store, name)
            title = f"Recurra, {flag} ({model.info.precision})"
            sides[f"{title}, in process"] = partial(in_process, partial(_time_engine, model))
            sides[f"{title}, gRPC"] = partial(served, name)
            errors[f"{title}, in process"] = _largest_error(store, name, loop, chunks[:50])
        rows = medians(options.rounds, sides)
    for side, row in rows.items():
        row["share of the loop's"] = row[_COST] / rows[_LOOP][_COST]
        if side in errors:
            row["largest error, millionths"] = 1e6 * errors[side]
    return rows


def run(options):
    """Tabulate CPU a chunk for each cell and size of chunk."""
    return {
        f"2 × {_HIDDEN} {cell}, {_STREAMS} streams, chunks of {frames}": _compare(
            cell, frames, options
        )
        for cell in ("LSTM", "GRU")
        for frames in _FRAMES
    }
