"""Preparing each of a recogniser's graphs: its served form, and its float passes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import onnx

from recurra.audio.codec import STEP_HOPS
from recurra.core.errors import BadInput, RecurraError
from recurra.core.limits import MAX_STATE_BYTES
from recurra.export.sherpa import checking, graphs
from recurra.export.sherpa.checking import Reference
from recurra.runtime.device import Device
from recurra.runtime.optimize import passes
from recurra.runtime.session import Array, Graph

_TRIAL_ROWS = 8  # of a decoder or joiner
# A quantised graph rounds its values and its float form does not, so only a gross error shows.
_DEQUANTISED_TOLERANCE = 0.3


class Part(NamedTuple):
    """One graph in its served form, verified against the untouched one."""

    served: onnx.ModelProto
    passes: list[str]
    graph: Graph  # `served` after those passes
    reference: Reference


@contextmanager
def _running(path: str) -> Iterator[None]:
    """Turn a failure of an untrusted graph into `BadInput`."""
    try:
        yield
    except RecurraError:
        raise
    except Exception as error:
        cause = " ".join(str(error).rpartition("Status Message: ")[2].split())
        raise BadInput(f"{path} does not run as sherpa-onnx would run it: {cause:.400}") from error


def encoder_part(
    original: onnx.ModelProto, declared: graphs.EncoderLayout, path: str, streams: list[Array]
) -> Part:
    """Prepare an encoder or a CTC model, checking it on some streams of windows."""
    if (size := 4 * sum(math.prod(port.shape) for port in declared.state)) > MAX_STATE_BYTES:
        raise BadInput(f"{path} has {size:,} bytes of state; the limit is {MAX_STATE_BYTES:,}")
    with _running(path):
        graph = Graph(original, Device())
        outputs = [checking.run_original(graph, declared, windows) for windows in streams]
        steps, width = outputs[0].shape
        if steps * STEP_HOPS != len(streams[0]) * declared.shift_frames:
            raise BadInput(f"{path} should give one output for every {STEP_HOPS} frames")
        served = graphs.served_encoder(original, declared, width)
        return _verified(path, served, Reference(streams, outputs, checking.run_encoder))


def decoder_part(original: onnx.ModelProto, path: str, context_size: int) -> Part:
    """Prepare a decoder, checking it on random contexts."""
    vocabulary = graphs.positive(graphs.metadata(original), "vocab_size", path)

    def run(graph: Graph, rows: Sequence[Array]) -> list[Array]:
        return list(graph.run(["decoded"], {"context": np.stack(rows)})[0])

    with _running(path):
        rows = list(np.random.default_rng(0).integers(vocabulary, size=(_TRIAL_ROWS, context_size)))
        outputs = _run_rows(original, [[row] for row in rows])
        served = graphs.served_decoder(original, context_size)
        return _verified(path, served, Reference(rows, outputs, run))


def joiner_part(original: onnx.ModelProto, path: str, encoder: Part, decoder: Part) -> Part:
    """Prepare a joiner, checking it on the outputs of the other two."""
    pairs = list(zip(encoder.reference.outputs[0], decoder.reference.outputs, strict=False))
    encoded, decoded = map(len, pairs[0])

    def run(graph: Graph, rows: Sequence[Array]) -> list[Array]:
        left, right = map(np.ascontiguousarray, np.split(np.stack(rows), [encoded], 1))
        return list(graph.run(["log_probs"], {"encoded": left, "decoded": right})[0])

    with _running(path):
        outputs = [logits - np.logaddexp.reduce(logits) for logits in _run_rows(original, pairs)]
        served = graphs.served_joiner(original, encoded, decoded)
        rows = list(map(np.concatenate, pairs))
        return _verified(path, served, Reference(rows, outputs, run))


def _run_rows(original: onnx.ModelProto, rows: Sequence[Sequence[Array]]) -> list[Array]:
    """Run an untouched graph on each row alone. A row has a value for each input, in order."""
    graph, output = Graph(original, Device()), original.graph.output[0].name
    feeds = (zip(graph.input_shapes, row, strict=True) for row in rows)
    return [graph.run([output], {name: x[None] for name, x in feed})[0][0] for feed in feeds]


def _verified(path: str, served: onnx.ModelProto, reference: Reference) -> Part:
    """Choose a graph's float passes, and refuse it unless it then matches the original."""
    if graphs.is_quantised(served):
        exact = passes.apply(served, ["dequantize"])
        if fault := reference.fault(exact, _DEQUANTISED_TOLERANCE):
            raise BadInput(f"{path} is quantised in a way that cannot be served: it {fault}")
        outputs = reference.run(Graph(exact, Device()), reference.inputs)
        reference = reference._replace(outputs=outputs)
    names = passes.choose_passes(served, lambda model: not reference.fault(model), int8=False)
    if not names and (fault := reference.fault(served)):
        raise BadInput(f"{path} cannot be served: it {fault}")
    return Part(served, names, Graph(passes.apply(served, names), Device()), reference)
