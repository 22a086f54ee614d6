"""Serving a forecaster: each row of `values` gets a forecast, and of `history` only the last.

A long chunk is taken a few rows an engine step, and its other rows wait in the codec state. With
none waiting, the codec state is one bool: whether the next row starts from a fresh state.
"""

from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from pydantic import StrictBool, TypeAdapter

from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_ANSWERS_BYTES
from recurra.engine.pipeline import ALWAYS_ESTIMATE, SLICE_WORK, STREAM_WORK, Pipeline, StepOutput
from recurra.engine.runners.step import StepRunner
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.kinds.tensors import TENSORS, Layout, Spec, Tensors
from recurra.runtime.arena import START_ROW, Arena, State
from recurra.runtime.cuda.device_view import all_finite
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.series.scaling import Doubles, Scaling
from recurra.series.work import count_rows
from recurra.tasks.forecast.recipe import ForecastRecipe

_MAX_ROWS_A_STEP = 32  # of one stream
_BYTES_A_WORK = 1024  # of a row's answer and state
_FRESH = TypeAdapter(StrictBool)


class _Rows(NamedTuple):
    """Rows that have yet to run."""

    values: Doubles
    silent: int  # how many of the first are history, and get no result


class _Waiting(NamedTuple):
    """The codec state of a stream that has rows left to run."""

    fresh: bool
    parts: tuple[_Rows | None, ...]  # None is a flush


_CodecState = bool | _Waiting


class Forecasting(Pipeline[_CodecState]):
    """Serves forecasts or simulations of streams of measurements."""

    input_kind, start = TENSORS, True

    def __init__(self, loader: Loader) -> None:
        recipe = ForecastRecipe.model_validate(loader.recipe)
        fitted = recipe.fitted
        assert fitted
        self.labels, count = fitted.columns, len(fitted.targets)
        self._scaling = Scaling(fitted.columns, fitted.mean, fitted.scale)
        self._required = slice(count * recipe.simulate, None if recipe.gaps == "refuse" else 0)
        self._runner = StepRunner(loader.graph("step", one_step=not recipe.lookback), ["y"])
        self.state_size, self._row_counts = self._runner.state_size, lru_cache(64)(self._rows_in)
        shape = (count,) if recipe.simulate else (recipe.horizon, count)
        more = ["surprise", *["reset"] * recipe.adapt]
        self._layout = (
            *(Spec(name, "float64", shape) for name in ("forecast", "low", "high")),
            *(Spec(name, "float64", ()) for name in more),
        )
        self._scale, self._mean = (
            np.array(values[:count] * 3 * recipe.horizon + [plain] * len(more))
            for values, plain in ((fitted.scale, 1), (fitted.mean, 0))
        )
        self.sample = Tensors.of({"values": np.array(fitted.mean)})
        # Every row makes a whole forecast, from the whole look-back window if there is one.
        row_bytes = self._scale.nbytes + 4 * self.state_size
        self._row_work = 1 + recipe.lookback // recipe.segment + row_bytes // _BYTES_A_WORK
        self._rows_a_step = min(_MAX_ROWS_A_STEP, SLICE_WORK // self._row_work or 1)
        if self._rows_a_step * self._row_work > STREAM_WORK:
            self.estimate_above = ALWAYS_ESTIMATE

    def estimate_work(
        self, codec_state: _CodecState, chunks: list[Chunk], cost: int
    ) -> tuple[int, int]:
        """Count the rows that run in this engine step as overhead, since the others wait anyway."""
        rows = self._rows_a_step
        if not isinstance(codec_state, _Waiting):
            rows = min(rows, count_rows(chunks, len(self.labels)))
        return cost, rows * self._row_work

    def parse_codec_state(self, data: bytes, fresh: _CodecState) -> bool:
        return _FRESH.validate_json(data)

    def _rows_in(self, layout: Layout) -> dict[str, int]:
        """Validate a chunk's layout, and return how many rows each of its tensors has."""
        counts = {spec.name: self._scaling.count(spec) for spec in layout}
        if len(counts) < len(layout) or not counts.keys() <= {"history", "values"}:
            raise BadInput(f"a chunk has `values`, `history` or both, not {', '.join(counts):.100}")
        if (size := counts.get("values", 0) * self._scale.nbytes) > MAX_ANSWERS_BYTES:
            raise TooLarge(
                f"the chunk's answers would have {size:,} bytes, and the limit is "
                f"{MAX_ANSWERS_BYTES:,}; send fewer rows, or send them as `history`"
            )
        return counts

    def advance(
        self, arena: Arena, rows: list[int], codec_states: list[Any], inputs: list[list[Any]]
    ) -> StepOutput:
        # A fast path for live streams, which mostly send one row each, all in one layout.
        firsts = [one[0] for one in inputs if len(one) == 1 and one[0] is not FLUSH]
        layouts = {chunk.layout for chunk in firsts} if len(firsts) == len(rows) else set()
        if len(layouts) == 1 and list(self._row_counts(layout := layouts.pop()).values()) == [1]:
            values = np.frombuffer(b"".join([chunk.data for chunk in firsts]), layout[0].dtype)
            ones = [1] * len(rows)
            y, state = self._run(arena, rows, codec_states, values.reshape(len(rows), -1), ones)
            return StepOutput(self._results(y, ones), [False] * len(rows), rows, state)
        return self._advance_any(arena, rows, codec_states, inputs)

    def _advance_any(
        self, arena: Arena, rows: list[int], states: list[_CodecState], inputs: list[list[Chunk]]
    ) -> StepOutput:
        """Run each stream's next few rows, up to a flush, and leave the others waiting."""
        taken: list[Doubles] = []
        after: list[_CodecState] = []
        running, fresh_at, lengths, answered, counts = [], [], [], [], []
        for row, codec_state, chunks in zip(rows, states, inputs, strict=True):
            fresh, parts = codec_state if isinstance(codec_state, _Waiting) else (codec_state, ())
            queue, length, count = [*parts, *self._queued(chunks)], 0, 0
            while queue and length < self._rows_a_step and not (length and queue[0] is None):
                if (part := queue.pop(0)) is None:
                    fresh = True
                    continue
                (values, silent), room = part, self._rows_a_step - length
                taken.append(values[:room])
                answered.append(np.arange(len(taken[-1])) >= silent)
                length, count = length + len(taken[-1]), count + max(0, len(taken[-1]) - silent)
                if len(values) > room:
                    queue.insert(0, _Rows(values[room:], max(0, silent - room)))
            if length:
                running.append(row)
                fresh_at.append(fresh)
                lengths.append(length)
            fresh = fresh and not length
            counts.append(count)
            # If only flushes are left, they amount to a fresh state.
            after.append(_Waiting(fresh, tuple(queue)) if any(queue) else fresh or bool(queue))
        is_decoding = [isinstance(codec_state, _Waiting) for codec_state in after]
        if not running:
            return StepOutput(Columns(counts, [[], []], Tensors), after, is_decoding=is_decoding)
        y, state = self._run(arena, running, fresh_at, np.concatenate(taken), lengths)
        results = self._results(y[np.concatenate(answered)], counts)
        return StepOutput(results, after, running, state, is_decoding)

    def _queued(self, chunks: list[Any]) -> list[_Rows | None]:
        """Turn chunks into rows to run, with None for each flush."""
        parts: list[_Rows | None] = []
        for chunk in chunks:
            if chunk is FLUSH:
                parts.append(None)
                continue
            counts, arrays = self._row_counts(chunk.layout), chunk.arrays()
            for name in filter(counts.get, ("history", "values")):
                rows = arrays[name].reshape(counts[name], -1)
                parts.append(_Rows(rows, len(rows) - 1 if name == "history" else 0))
        return parts

    def _run(
        self, arena: Arena, rows: list[int], fresh: list[bool], values: Doubles, lengths: list[int]
    ) -> tuple[Array, State]:
        """Scale the values and run the graph on them. Return its output and the next state."""
        x = self._scaling.scaled(values, self._required)
        state = arena.gather(np.where(fresh, START_ROW, rows))
        (y,), state = self._runner.run(x, lengths, state)
        if not (all_finite(y) and all_finite(state)):
            raise BadInput("on these values the model's answer would not be finite")
        return y, state

    def _results(self, y: Array, counts: list[int]) -> Columns:
        """Unscale the graph's output, and pack each row of it as one result's tensors."""
        each = (y * self._scale + self._mean).view(f"V{self._scale.nbytes}").ravel().tolist()
        return Columns(counts, [list(repeat(self._layout, len(each))), each], Tensors)
