"""Serving a tagger: chunks to words, words through the graph, and labels out.

A word waits in its stream's carry until its label is final: until the sentence ends under a
bidirectional model, and until the look-ahead has arrived under a one-way one.
"""

from operator import add
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter

from recurra.core.chunks import FLUSH, Chunk
from recurra.core.limits import MAX_WORD_CHARS
from recurra.core.results import Boundary, Columns
from recurra.engine.pipeline import Advance, Pipeline
from recurra.engine.step import StepRunner
from recurra.engine.whole import WholeRunner
from recurra.runtime.arena import START_ROW, Arena
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.tasks import segment
from recurra.tasks.tag import codec
from recurra.tasks.tag.recipe import TagRecipe

_NONE, _SENTENCE, _FORCED = map(int, Boundary)
_OUTPUTS = ("label", "score")

_Offset = Annotated[int, Field(ge=0, lt=2**62)]
Carry = tuple[
    _Offset,  # how much input has come
    Annotated[str, Field(max_length=segment.WINDOW)],  # text that is not yet a settled word
    list[Annotated[str, Field(max_length=MAX_WORD_CHARS)]],  # words that wait for their label
    list[_Offset],  # and where each starts
    Annotated[int, Field(ge=_NONE, le=_FORCED)],  # the boundary before the next word to go out
]
_CARRY: TypeAdapter[Carry] = TypeAdapter(Carry)


class _Words:
    """A batch's words in columns, stream after stream."""

    __slots__ = ("boundaries", "counts", "starts", "texts")

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.starts: list[int] = []
        self.boundaries: dict[int, int] = {}  # by a word's index, where there is one
        self.counts: list[int] = []

    def read(self, carry: Carry, chunks: list[Chunk], ends: list[int]) -> tuple[int, str]:
        """Add one stream's waiting and new words, and to `ends` the index after each sentence.
        Returns the first two parts of its next carry."""
        position, held, waiting, waiting_starts, _ = carry
        texts, starts = self.texts, self.starts
        texts += waiting
        starts += waiting_starts
        for after, chunk in enumerate(chunks, 1):
            if isinstance(chunk, str):
                ended = after < len(chunks) and chunks[after] is FLUSH  # spares a second scan
                held = segment.scan(held + chunk, position - len(held), ended, texts, starts, ends)
                position += len(chunk)
                continue
            if held and chunk:
                held = segment.scan(held, position - len(held), True, texts, starts, ends)
            if chunk is FLUSH:
                ends.append(len(texts))
                continue
            assert isinstance(chunk, list)
            texts += chunk
            for word in chunk:
                starts.append(position)
                position += len(word) + 1
        return position, held

    def hold_back(self, first: int) -> tuple[list[str], list[int]]:
        """Take out the words from `first` on."""
        held = self.texts[first:], self.starts[first:]
        del self.texts[first:], self.starts[first:]
        return held


class _Tagger(Pipeline):
    start: Carry = (0, "", [], [], _SENTENCE)
    _max_waiting: int

    def __init__(self, loader: Loader) -> None:
        self._codec = codec.TagCodec.from_bytes(loader.files[codec.FILE])
        self.labels = self._codec.labels

    def parse_carry(self, data: bytes, fresh: Carry) -> Carry:
        carry = _CARRY.validate_json(data)
        position, held, waiting, starts, _ = carry
        if position < len(held) or not len(starts) == len(waiting) <= self._max_waiting:
            raise ValueError("the waiting words do not fit the model")
        return carry

    def _labelled(self, words: _Words, outputs: list[Array]) -> Columns:
        texts, starts = words.texts, words.starts
        if not texts:
            return Columns(words.counts, [[]] * 6)
        boundaries = [_NONE] * len(texts)
        for index, boundary in words.boundaries.items():
            boundaries[index] = boundary
        ends = list(map(add, starts, map(len, texts)))
        labels, scores = self._codec.decode(outputs[0]), outputs[1].tolist()
        return Columns(words.counts, [texts, starts, ends, labels, scores, boundaries])


class OneWayTagger(_Tagger):
    """Each sentence runs from the starting state, so the sentences of a chunk run side by side."""

    def __init__(self, loader: Loader, recipe: TagRecipe) -> None:
        super().__init__(loader)
        self._runner = StepRunner(loader.graph("step", one_step=True), _OUTPUTS)
        self.state_size = self._runner.state_size
        self._max_waiting = recipe.lookahead

    def advance(
        self, arena: Arena, rows: list[int], carries: list[Any], inputs: list[list[Chunk]]
    ) -> Advance:
        words, lookahead = _Words(), self._max_waiting
        texts, after = words.texts, []
        # A run is the steps of one sentence in this batch.
        steps: list[str | None] = []
        lengths, sources = [], []
        early: list[int] = []  # steps that only look ahead, and label nothing
        open_runs, open_rows = [], []
        for row, carry, chunks in zip(rows, carries, inputs, strict=True):
            first = start = len(texts)  # of the stream's words, and of the sentence's
            ends: list[int] = []
            position, held = words.read(carry, chunks, ends)
            seen, boundary = len(carry[2]), carry[4]  # the waiting words have had their steps
            for end in (*ends, None):
                new: list[Any] = texts[start + seen : end]
                if end is not None and (new or seen):
                    new += [None] * lookahead
                if new:
                    lengths.append(len(new))
                    sources.append(row if seen or not boundary else START_ROW)
                    silent = lookahead - seen
                    if silent:
                        early += range(len(steps), len(steps) + min(silent, len(new)))
                    steps += new
                    if boundary and len(new) > silent:
                        words.boundaries[start], boundary = boundary, _NONE
                    if end is None:
                        open_runs.append(len(lengths) - 1)
                        open_rows.append(row)
                if end is not None:
                    start, seen, boundary = end, 0, _SENTENCE
            if lookahead:
                waiting, starts = words.hold_back(max(start, len(texts) - lookahead))
            else:
                waiting, starts = carry[2:4]
            after.append((position, held, waiting, starts, boundary))
            words.counts.append(len(texts) - first)
        if not steps:
            return Advance(self._labelled(words, []), after)

        ys, state = self._runner.run(self._codec.encode(steps), lengths, arena.gather(sources))
        if early:
            ys = [np.delete(y, early, 0) for y in ys]
        if len(open_runs) < len(lengths):
            state = state[open_runs]
        return Advance(self._labelled(words, ys), after, open_rows, state)


class BidirectionalTagger(_Tagger):
    guesses = True

    def __init__(self, loader: Loader, recipe: TagRecipe) -> None:
        super().__init__(loader)
        self._runner = WholeRunner(loader.graph("whole", one_step=False), _OUTPUTS)
        self._max_waiting = recipe.max_sentence_tokens

    def advance(
        self, arena: Arena, rows: list[int], carries: list[Any], inputs: list[list[Chunk]]
    ) -> Advance:
        words, longest = _Words(), self._max_waiting
        lengths, after = [], []
        for carry, chunks in zip(carries, inputs, strict=True):
            first = start = len(words.texts)
            ends: list[int] = []
            position, held = words.read(carry, chunks, ends)
            boundary = carry[4]
            for end in (*ends, None):
                while (len(words.texts) if end is None else end) - start > longest:
                    lengths.append(longest)
                    words.boundaries[start] = boundary
                    start, boundary = start + longest, _FORCED
                if end is not None and end > start:
                    lengths.append(end - start)
                    words.boundaries[start] = boundary
                    start, boundary = end, _SENTENCE
            after.append((position, held, *words.hold_back(start), boundary))
            words.counts.append(start - first)
        ys = self._runner.run(self._codec.encode(words.texts), lengths) if lengths else []
        return Advance(self._labelled(words, ys), after)

    def guess(self, carries: list[Any]) -> Columns:
        """What the finals would be if every stream ended here."""
        return self.advance(_NO_ARENA, [], carries, [[FLUSH]] * len(carries)).final


_NO_ARENA = Arena(0, 0)


def load(loader: Loader) -> Pipeline:
    recipe = TagRecipe.model_validate(loader.recipe)
    return (BidirectionalTagger if recipe.bidirectional else OneWayTagger)(loader, recipe)
