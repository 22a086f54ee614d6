"""Serving an imported model: a run of its graph for each chunk, batched with those of equal shape.

Import has given the graph inputs `x0`, `x1`... and outputs `y0`, `y1`... with the batch first, and
one `state`. A stream's carry says whether its next chunk starts from a fresh state.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from pydantic import StrictBool, TypeAdapter

from recurra.core.errors import BadInput
from recurra.engine.pipeline import Pipeline, StepOutput
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.kinds.signature import FREE, Signature
from recurra.kinds.tensors import TENSORS, Layout, Spec, Tensors
from recurra.runtime.arena import START_ROW, Arena
from recurra.runtime.cuda.device_view import AnyArray, all_finite, concatenate
from recurra.runtime.loader import Loader

_CODEC_STATE = TypeAdapter(StrictBool)

Run = tuple[int, bytes, bool]  # a stream's place in the batch, its chunk, and whether it is fresh
Answer = tuple[Layout, bytes]


class Imported(Pipeline):
    input_kind, start = TENSORS, True

    signature: Signature

    def __init__(self, loader: Loader) -> None:
        self.signature = signature = Signature.model_validate(loader.recipe)
        self._graph = loader.graph("step", one_step=signature.one_step, ours=False)
        self.state_size = self._graph.input_shapes["state"][1] if signature.stateful else 0
        self._outputs = [f"y{number}" for number in range(len(signature.outputs))]
        self._outputs += ["next_state"] * signature.stateful
        self.check = lru_cache(256)(self._check)
        shapes = zip(signature.inputs, signature.sample_shapes, strict=True)
        layout = tuple(Spec(port.name, port.dtype, shape) for port, shape in shapes)
        self.sample = Tensors(layout, bytes(sum(spec.size for spec in layout)))

    def parse_codec_state(self, data: bytes, fresh: bool) -> bool:
        return _CODEC_STATE.validate_json(data)

    def _check(self, layout: Layout) -> list[str]:
        """The graph's name for each tensor, if they are those that the model takes."""
        ports = {port.name: (number, port) for number, port in enumerate(self.signature.inputs)}
        if sorted(spec.name for spec in layout) != sorted(ports):
            given = ", ".join(spec.name for spec in layout)
            raise BadInput(f"the model's inputs are {', '.join(ports)}, not {given:.200}")
        for name, dtype, shape in layout:
            port = ports[name][1]
            sizes = zip(port.shape, shape, strict=False)
            fits = len(shape) == len(port.shape) and all(a in (FREE, b) for a, b in sizes)
            if dtype != port.dtype or not fits or 0 in shape:
                raise BadInput(
                    f"the model takes {port} with no batch axis (-1 is any length above 0), "
                    f"not {dtype} {list(shape)}"
                )
        return [f"x{ports[spec.name][0]}" for spec in layout]

    def advance(
        self, arena: Arena, rows: list[int], codec_states: list[Any], inputs: list[list[Chunk]]
    ) -> StepOutput:
        rounds, after = _rounds(codec_states, inputs)
        answers: list[list[Answer]] = [[] for _ in rows]
        table: AnyArray = None  # the starting state, and then each state after the last round
        places: dict[int, int] = {}  # in it, by stream
        written, states = [], []
        for number, groups in enumerate(rounds):
            results = []
            for layout, runs in self._batches(groups):
                state = None
                if self.state_size and not number:
                    state = arena.gather([START_ROW if fresh else rows[n] for n, _, fresh in runs])
                elif self.state_size:
                    state = table[[0 if fresh else places[n] for n, _, fresh in runs]]
                outputs, state = self._run(layout, [data for _, data, _ in runs], state)
                results.append(state)
                for (stream, _, _), answer in zip(runs, outputs, strict=True):
                    answers[stream].append(answer)
            if not self.state_size:
                continue
            streams = [stream for runs in groups.values() for stream, _, _ in runs]
            if len(rounds) == 1:
                written, states = streams, results
                break
            table = concatenate([arena.gather([START_ROW]), *results])
            places = {stream: place for place, stream in enumerate(streams, 1)}
            later = rounds[number + 1].values() if number + 1 < len(rounds) else ()
            going_on = {stream for runs in later for stream, _, _ in runs}
            if done := [stream for stream in streams if stream not in going_on]:
                written += done
                states.append(table[[places[stream] for stream in done]])
        state = (states[0] if len(states) == 1 else concatenate(states)) if states else None
        return StepOutput(Columns.of(Tensors, answers), after, [rows[n] for n in written], state)

    def _batches(self, groups: dict[Layout, list[Run]]) -> list[tuple[Layout, list[Run]]]:
        if self.signature.batched:
            return list(groups.items())
        return [(layout, [run]) for layout, runs in groups.items() for run in runs]

    def _run(
        self, layout: Layout, chunks: list[bytes], state: AnyArray
    ) -> tuple[list[Answer], AnyArray]:
        names, count = self.check(layout), len(chunks)
        raw = np.frombuffer(b"".join(chunks), np.uint8).reshape(count, -1)
        ends = accumulate(spec.size for spec in layout)
        feed = {
            name: np.ascontiguousarray(raw[:, end - spec.size : end])
            .view(spec.dtype)
            .reshape(count, *spec.shape)
            for name, spec, end in zip(names, layout, ends, strict=True)
        }
        try:
            ys = self._graph.run(self._outputs, feed if state is None else feed | {"state": state})
        except Exception as error:
            cause = str(error).rpartition("Status Message: ")[2]
            raise BadInput(
                f"the model failed on this input: {' '.join(cause.split()):.300}"
            ) from error
        if state is not None and not all_finite(state := ys.pop()):
            raise BadInput("this input would put NaN or infinity in the stream's state")
        if any(len(y) != count for y in ys):
            raise BadInput("the model's outputs lose their batch axis on this input")
        ports = zip(self.signature.outputs, ys, strict=True)
        made = tuple([Spec(port.name, port.dtype, y.shape[1:]) for port, y in ports])
        parts = [np.ascontiguousarray(y).reshape(count, y.size // count).view(np.uint8) for y in ys]
        data = (parts[0] if len(parts) == 1 else np.concatenate(parts, 1)).tobytes()
        size = len(data) // count
        return [(made, data[n * size : (n + 1) * size]) for n in range(count)], state


def _rounds(
    codec_states: list[bool], inputs: list[list[Any]]
) -> tuple[list[dict[Layout, list[Run]]], list[bool]]:
    """Every stream's first chunk, by layout; then every second one, and so on. Also the carries."""
    rounds: list[dict[Layout, list[Run]]] = []
    after = []
    for stream, (fresh, chunks) in enumerate(zip(codec_states, inputs, strict=True)):
        number = 0
        for chunk in chunks:
            if chunk is FLUSH:
                fresh = True
            elif chunk.layout:
                if number == len(rounds):
                    rounds.append(defaultdict(list))
                rounds[number][chunk.layout].append((stream, chunk.data, fresh))
                number, fresh = number + 1, False
        after.append(fresh)
    return rounds, after
