"""Serving an imported model: one run of its graph for each chunk, batched by tensor layout.

`recurra import` has given the graph inputs `x0`, `x1`... and outputs `y0`, `y1`... with the batch
first, and one `state`.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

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


class Run(NamedTuple):
    """One chunk of one stream, which is one row in a run of the graph."""

    stream: int  # its index in the engine's batch
    data: bytes
    fresh: bool  # whether it starts from the initial state


Answer = tuple[Layout, bytes]


class ImportedPipeline(Pipeline[bool]):
    """Runs an imported graph. The codec state says whether the next chunk starts a new sequence."""

    input_kind, start = TENSORS, True

    signature: Signature

    def __init__(self, loader: Loader) -> None:
        self.signature = signature = Signature.model_validate(loader.recipe)
        self._graph = loader.graph(
            "step", one_step=signature.one_step, ours=False, passes=signature.passes
        )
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
        """Check a chunk's layout against the signature, and return each tensor's input name."""
        ports = {port.name: port for port in self.signature.inputs}
        if sorted(spec.name for spec in layout) != sorted(ports):
            given = ", ".join(spec.name for spec in layout)
            raise BadInput(f"the model's inputs are {', '.join(ports)}, not {given:.200}")
        for name, dtype, shape in layout:
            port = ports[name]
            sizes = zip(port.shape, shape, strict=False)
            fits = len(shape) == len(port.shape) and all(a in (FREE, b) for a, b in sizes)
            if dtype != port.dtype or not fits or 0 in shape:
                raise BadInput(
                    f"the model takes {port} with no batch axis (-1 is any length above 0), "
                    f"not {dtype} {list(shape)}"
                )
        return [f"x{list(ports).index(spec.name)}" for spec in layout]

    def advance(
        self, arena: Arena, rows: list[int], codec_states: list[bool], inputs: list[list[Chunk]]
    ) -> StepOutput[bool]:
        """Run the chunks in rounds, since a stream's chunk needs the state after its last one."""
        rounds, after = _group_into_rounds(codec_states, inputs)
        answers: list[list[Answer]] = [[] for _ in rows]
        table: AnyArray = None  # the initial state, then each stream's after the previous round
        table_rows: dict[int, int] = {}  # each stream's row in that table
        written, states = [], []
        for number, groups in enumerate(rounds):
            results = []
            for layout, runs in self._batches(groups):
                state = None
                if self.state_size and not number:
                    state = arena.gather([START_ROW if r.fresh else rows[r.stream] for r in runs])
                elif self.state_size:
                    state = table[[0 if run.fresh else table_rows[run.stream] for run in runs]]
                outputs, state = self._run(layout, [run.data for run in runs], state)
                results.append(state)
                for run, answer in zip(runs, outputs, strict=True):
                    answers[run.stream].append(answer)
            if not self.state_size:
                continue
            streams = [run.stream for runs in groups.values() for run in runs]
            if len(rounds) == 1:
                written, states = streams, results
                break
            table = concatenate([arena.gather([START_ROW]), *results])
            table_rows = {stream: place for place, stream in enumerate(streams, 1)}
            later = rounds[number + 1].values() if number + 1 < len(rounds) else ()
            continuing = {run.stream for runs in later for run in runs}
            if done := [stream for stream in streams if stream not in continuing]:
                written += done
                states.append(table[[table_rows[stream] for stream in done]])
        state = (states[0] if len(states) == 1 else concatenate(states)) if states else None
        return StepOutput(Columns.of(Tensors, answers), after, [rows[n] for n in written], state)

    def _batches(self, groups: dict[Layout, list[Run]]) -> list[tuple[Layout, list[Run]]]:
        """Return the runs that go together: by layout, or singly if the model cannot batch."""
        if self.signature.batched:
            return list(groups.items())
        return [(layout, [run]) for layout, runs in groups.items() for run in runs]

    def _run(
        self, layout: Layout, chunks: list[bytes], state: AnyArray
    ) -> tuple[list[Answer], AnyArray]:
        """Run the graph on chunks of one layout, and return their outputs and the next state."""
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


def _group_into_rounds(
    codec_states: list[bool], inputs: list[list[Any]]
) -> tuple[list[dict[Layout, list[Run]]], list[bool]]:
    """Group every stream's first chunk by layout, then every second chunk, and so on.

    Also returns each stream's next codec state.
    """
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
                # Skipping the named tuple's own constructor saves about 100 ns a chunk.
                run = tuple.__new__(Run, (stream, chunk.data, fresh))
                rounds[number][chunk.layout].append(run)
                number, fresh = number + 1, False
        after.append(fresh)
    return rounds, after
