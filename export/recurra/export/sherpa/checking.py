"""Checking a recogniser's served graphs against the untouched ones, and int8 on speech."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from recurra.engine.runners.window import WindowRunner
from recurra.engine.search.synchronous import Hypothesis, greedy_search
from recurra.engine.search.transducer import Scorer
from recurra.export.compare import gap
from recurra.export.sherpa.graphs import EncoderLayout
from recurra.runtime.arena import START_ROW, Arena
from recurra.runtime.device import Device
from recurra.runtime.session import Array, Graph

TOLERANCE = 1e-4


class Reference(NamedTuple):
    """What an untouched graph gave for some inputs, each alone, and how to run its served form."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    run: Callable[[Graph, Sequence[Array]], list[Array]]  # all of the inputs in one batch

    def fault(self, model: onnx.ModelProto, tolerance: float = TOLERANCE) -> str:
        """Say how a served form fails to match, or return "" if it matches."""
        graph = Graph(model, Device())
        together = self.run(graph, self.inputs)
        if not (error := np.max(list(map(gap, together, self.outputs)))) <= tolerance:
            return f"differs from the original by {error:.2g}"
        if not gap(self.run(graph, self.inputs[:1])[0], together[0]) <= TOLERANCE:
            return "gives a stream other results in a batch than alone"
        return ""

    def is_batch_invariant(self, graph: Graph) -> bool:
        """Return whether an input gives the same bits alone as in a batch."""
        return np.array_equal(self.run(graph, self.inputs[:1])[0], self.run(graph, self.inputs)[0])


def run_original(graph: Graph, layout: EncoderLayout, windows: Array) -> Array:
    """Run the untouched encoder on one stream's windows, as sherpa-onnx does: [steps, width]."""
    state = [
        np.expand_dims(np.zeros(port.shape, port.dtype), port.batch_axis or 0)
        for port in layout.state
    ]
    names, outputs = [port.name for port in (layout.window, *layout.state)], []
    for window in windows:
        feed = dict(zip(names, [window[None], *state], strict=True))
        y, *state = graph.run([one.name for one in layout.outputs], feed)
        outputs.append(y[0])
    return np.concatenate(outputs)


def run_encoder(graph: Graph, streams: Sequence[Array]) -> list[Array]:
    """Run a served encoder on each stream's windows, and return each one's [steps, width]."""
    runner, counts = WindowRunner(graph), list(map(len, streams))
    arena, rows = Arena(0, runner.state_size), [START_ROW] * len(streams)
    y, _ = runner.run(arena, rows, np.concatenate(streams), counts)
    return [part.reshape(-1, y.shape[-1]) for part in np.split(y, np.cumsum(counts)[:-1])]


def encoder_feeds(graph: Graph, streams: Sequence[Array]) -> Iterator[Mapping[str, Array]]:
    """Yield the inputs of each run of a served encoder on these streams."""
    for windows in streams:
        state = np.zeros((1, graph.input_shapes["state"][1]), np.float32)
        for window in windows:
            yield (feed := {"x0": window[None], "state": state})
            (state,) = graph.run(["next_state"], feed)


def transcripts(encoder: Graph, scorer: Scorer, streams: Sequence[Array]) -> list[tuple[int, ...]]:
    """Return each stream's tokens under greedy search."""
    start = [Hypothesis(scorer.start)]
    outputs = run_encoder(encoder, streams)
    return [greedy_search(scorer, y[:, None], [0], start)[0].tokens for y in outputs]


def token_errors(got: Sequence[Sequence[int]], wanted: Sequence[Sequence[int]]) -> int:
    """Count the tokens that must be changed, added or removed to turn `got` into `wanted`."""
    import jiwer

    references, texts = ([" ".join(map(str, one)) for one in side] for side in (wanted, got))
    found = jiwer.process_words(references, texts)
    return found.substitutions + found.insertions + found.deletions
