"""Serving a text classifier. A sequence is all that comes between two flushes, of any length."""

from operator import add

import numpy as np

from recurra.engine.pipeline import ALWAYS_ESTIMATE, Pipeline
from recurra.engine.runners.whole import WholeRunner
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.pipelines.classifier import (
    Classifier,
    CodecState,
    OneWayClassifier,
    OpenSequence,
    StateUpdate,
)
from recurra.runtime.arena import Arena
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.tasks.classify.recipe import ClassifyRecipe


class BidirectionalClassifier(Classifier):
    """A classifier that reads a window of words at a time.

    A text's logits are the mean of its windows' logits, weighted by their lengths. The codec state
    holds the weighted sum.
    """

    estimate_above = ALWAYS_ESTIMATE

    def __init__(self, loader: Loader, recipe: ClassifyRecipe) -> None:
        super().__init__(loader)
        self._runner = WholeRunner(loader.graph("whole", one_step=False), [], ["logits"])
        self._max_waiting = recipe.window_words

    def _run(self, arena: Arena, sequences: list[OpenSequence]) -> StateUpdate:
        size, owners, lengths = self._max_waiting, [], []
        words: list[str] = []
        for sequence in sequences:
            ready = len(sequence.words) if sequence.ended else len(sequence.words) // size * size
            for start in range(0, ready, size):
                owners.append(sequence)
                lengths.append(min(size, ready - start))
            words += sequence.words[:ready]
            del sequence.words[:ready]
        if words:
            (logits,) = self._runner.run(self._encode(words), lengths)
            weighted = (logits * np.array(lengths)[:, None]).tolist()
            for sequence, length, row in zip(owners, lengths, weighted, strict=True):
                sequence.logits = tuple(map(add, sequence.logits, row) if sequence.steps else row)
                sequence.steps += length
        return (), None

    def _logits(self, sequences: list[OpenSequence]) -> Array:
        steps = [[sequence.steps] for sequence in sequences]
        means: Array = super()._logits(sequences) / np.array(steps)
        return means

    def partial_results(self, codec_states: list[CodecState]) -> Columns:
        """Return the verdict that each stream would get if it ended here."""
        flushes: list[list[Chunk]] = [[FLUSH] if c.start < c.position else [] for c in codec_states]
        return self.advance(_NO_ARENA, [0] * len(codec_states), codec_states, flushes).final


_NO_ARENA = Arena(0, 0)  # a bidirectional model keeps no recurrent state


def load(loader: Loader) -> Pipeline:
    """Build the pipeline that suits the stored model's recipe."""
    recipe = ClassifyRecipe.model_validate(loader.recipe)
    return (
        BidirectionalClassifier(loader, recipe)
        if recipe.bidirectional
        else OneWayClassifier(loader)
    )
