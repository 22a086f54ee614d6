"""Serving a classifier of time series."""

from collections.abc import Callable
from typing import Any

import numpy as np

from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_CLASSIFIED_ROWS
from recurra.engine.pipeline import STREAM_WORK
from recurra.kinds.chunks import Chunk, cost
from recurra.kinds.tensors import TENSORS, Tensors
from recurra.pipelines.classifier import CodecState, OneWayClassifier, OpenSequence
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.series.scaling import Scaling
from recurra.series.work import count_rows
from recurra.tasks.classify_series.recipe import SeriesClassifyRecipe


class SeriesClassifier(OneWayClassifier):
    """A one-way classifier whose steps are rows of measurements. Its offsets count rows."""

    input_kind = TENSORS
    # The shortest row is one float32.
    estimate_above = cost(Tensors.of({"values": np.zeros(STREAM_WORK, np.float32)}))

    def estimate_work(
        self, codec_state: CodecState, chunks: list[Chunk], cost: int
    ) -> tuple[int, int]:
        """Count each row as a step of the network, however few bytes it has."""
        rows = count_rows(chunks, len(self._scaling.columns))
        return super().estimate_work(codec_state, chunks, max(cost, rows))

    def _load_codec(self, loader: Loader) -> tuple[Callable[[list[Any]], Array], list[str]]:
        recipe = SeriesClassifyRecipe.model_validate(loader.recipe)
        fitted, required = recipe.fitted, slice(None if recipe.gaps == "refuse" else 0)
        assert fitted
        self._scaling = scaling = Scaling(fitted.columns, fitted.mean, fitted.scale)
        self.sample = Tensors.of({"values": scaling.mean})
        return lambda rows: scaling.scaled(np.array(rows), required), fitted.classes

    def _append(self, sequence: OpenSequence, chunk: Chunk, before_flush: bool) -> None:
        if not isinstance(chunk, Tensors) or not chunk.layout:
            return
        if [spec.name for spec in chunk.layout] != ["values"]:
            raise BadInput("a chunk has one tensor, `values`")
        if (count := self._scaling.count(chunk.layout[0])) > MAX_CLASSIFIED_ROWS:
            raise TooLarge(f"a chunk has {count:,} rows; the limit is {MAX_CLASSIFIED_ROWS:,}")
        sequence.words += list(chunk.arrays()["values"].reshape(count, len(self._scaling.columns)))
        sequence.end += count
