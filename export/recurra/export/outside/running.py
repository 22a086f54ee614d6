"""Running sample streams through an outside model, both untouched and wrapped for serving."""

from collections.abc import Iterator, Mapping
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from recurra.core.errors import BadInput
from recurra.export.outside.roles import Roles
from recurra.kinds.signature import FREE, Port
from recurra.runtime.session import Array, Graph

STREAMS, STEPS = 3, 3
_LENGTHS = 5, 1, 64, 160, 256, 512, 1024, 2048, 16_000  # to try for a free axis
_MOST_JOINS = 64

Chunks = list[Array]  # for each input that a stream sends: [steps, streams, ...]


def trial_chunks(roles: Roles, sample: Mapping[str, Array]) -> Iterator[Chunks]:
    """Yield chunks to try the model on: the user's sample, or random ones of various lengths."""
    if sample:
        whole = sample_chunks(roles, sample)
        picks = np.arange(STEPS * STREAMS) * len(whole[0]) // (STEPS * STREAMS)
        yield [one[picks.reshape(STREAMS, STEPS).T, 0] for one in whole]
        return
    rng = np.random.default_rng(0)
    for length in _LENGTHS if any(FREE in port.shape for port in roles.sent) else [0]:
        sizes = [[length if size == FREE else size for size in port.shape] for port in roles.sent]
        if max(np.prod(one, dtype=float) for one in sizes) > 2**22:
            return
        values = [rng.uniform(-1, 1, (STEPS, STREAMS, *one)) for one in sizes]
        # 0 and 1 are the integers that are likeliest to be valid.
        yield [
            (one if port.dtype.startswith("float") else one > 0).astype(port.dtype)
            for one, port in zip(values, roles.sent, strict=True)
        ]


def sample_chunks(roles: Roles, sample: Mapping[str, Array]) -> Chunks:
    """Validate the user's sample, and return it as the chunks of one stream."""
    for port in roles.sent:
        one = sample.get(port.name, np.empty(0))
        if one.ndim != len(port.shape) + 1 or one.dtype != port.dtype or not len(one):
            raise BadInput(f"the sample needs an array of chunks, each {port}")
    if len({len(sample[port.name]) for port in roles.sent}) > 1:
        raise BadInput("the sample's arrays must have equally many chunks")
    return [sample[port.name][:, None] for port in roles.sent]


def joined_chunks(chunks: Chunks) -> Iterator[Chunks]:
    """Yield the steps joined into one chunk, for each choice of the inputs' time axes."""
    for axes in islice(product(*(range(1, one.ndim - 1) for one in chunks)), _MOST_JOINS):
        yield [np.concatenate(one, axis)[None] for one, axis in zip(chunks, axes, strict=True)]


def run_original(graph: Graph, roles: Roles, chunks: Chunks) -> list[dict[str, Array]]:
    """Step the unwrapped model through the chunks, feeding back its state and context.

    Return every output of each step, the state's too, in the model's own shapes.
    """
    return [step.outputs for step in original_steps(graph, roles, chunks)]


class Step(NamedTuple):
    """What the unwrapped model took and gave in one run."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]


def original_steps(graph: Graph, roles: Roles, chunks: Chunks) -> list[Step]:
    """Do as `run_original`, and return each step's inputs too."""
    streams, hints = chunks[0].shape[1], roles.hints

    def placed(value: Array, port: Port) -> Array:
        return value[0, ...] if port.batch_axis is None else np.moveaxis(value, 0, port.batch_axis)

    def filled(port: Port, value: float | Array) -> Array:
        return placed(np.full((streams, *port.shape), value, port.dtype), port)

    state = {port.name: filled(port, roles.initial_state.get(port.name, 0)) for port in roles.state}
    tails = {
        port.name: np.zeros((streams, *context.shape), port.dtype)
        for port in roles.sent
        if (context := roles.context_of(port))
    }
    names = list(dict.fromkeys([*(one.name for one in roles.outputs), *roles.pairs.values()]))
    steps: list[Step] = []
    for values in zip(*chunks, strict=True):
        feed = roles.constants | state
        feed |= {p.name: filled(p, hints.controls[p.name][bool(steps)]) for p in roles.controls}
        for port, value in zip(roles.sent, values, strict=True):
            if context := roles.context_of(port):
                value = np.concatenate([tails[port.name], value], 1 + context.axis)
                tails[port.name] = value.take(range(-context.length, 0), 1 + context.axis)
            feed[port.name] = placed(value, port)
        outputs = dict(zip(names, graph.run(names, feed), strict=True))
        steps.append(Step(feed, outputs))
        for given, made in roles.pairs.items():
            if outputs[made].shape != state[given].shape:
                raise BadInput(
                    f"the state goes in as {given} {list(state[given].shape)}, and comes out as "
                    f"{made} {list(outputs[made].shape)}"
                )
            state[given] = outputs[made]
    return steps


def run_wrapped(graph: Graph, roles: Roles, chunks: Chunks) -> list[Array]:
    """Step the wrapped model through the chunks. Return each output as [steps, streams, ...]."""
    names, steps = [f"y{number}" for number in range(len(roles.outputs))], []
    state = {}
    if roles.stateful:
        state["state"] = np.zeros((chunks[0].shape[1], graph.input_shapes["state"][1]), np.float32)
    for values in zip(*chunks, strict=True):
        feed = {f"x{number}": value for number, value in enumerate(values)}
        ys = graph.run([*names, *["next_state"] * len(state)], feed | state)
        state = {"state": ys.pop()} if state else {}
        steps.append(ys)
    return list(map(np.stack, zip(*steps, strict=True)))
