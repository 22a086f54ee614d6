"""Serving a tagger: chunks to words, words through the graph, and labels out.

A word waits in its stream's carry until its label is final: until the sentence ends under a
bidirectional model, and until the look-ahead has arrived under a one-way one.
"""

from operator import add
from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter

from recurra.engine.pipeline import ALWAYS_ESTIMATE, STREAM_WORK, WORD_WORK, Pipeline, StepOutput
from recurra.engine.runners.step import StepRunner
from recurra.engine.runners.whole import WholeRunner
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.kinds.tokens import Token
from recurra.runtime.arena import START_ROW, Arena, State
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.tasks.tag import character_features
from recurra.tasks.tag.codec_state import FORCED, NONE, SENTENCE, CodecState, Edge, Text, Words
from recurra.tasks.tag.constraints import Constraints
from recurra.tasks.tag.recipe import TagRecipe
from recurra.tasks.tag.segmenter import Held, Segmenter
from recurra.text.sentences import Offset
from recurra.text.word_features import FILE, WordCodec

# A word of an entity that has not ended: its text, start, label, score and boundary.
_Open = tuple[Text, Offset, Annotated[int, Field(ge=0)], Annotated[float, Field(ge=0, le=1)], Edge]
_JSON = ConfigDict(val_json_bytes="base64")
_CODEC_STATE: TypeAdapter[CodecState] = TypeAdapter(CodecState, config=_JSON)
_WITH_OPEN: TypeAdapter[tuple[CodecState, list[_Open]]] = TypeAdapter(
    tuple[CodecState, list[_Open]], config=_JSON
)


class _Tagger(Pipeline):
    start: Any = (0, "", [], [], SENTENCE)
    _max_waiting: int

    def __init__(self, loader: Loader, codec: WordCodec) -> None:
        self._codec, self.labels = codec, list(dict.fromkeys(codec.output_labels))
        self.marks_spans = bool(codec.prefixes)
        self._outputs = ["label", "score", *["logits"] * self.marks_spans]
        self._segmenter = None
        if character_features.FILE in loader.files:
            alphabet = character_features.CharacterCodec.from_bytes(
                loader.files[character_features.FILE]
            )
            self._segmenter = Segmenter(alphabet, loader.graph("segmenter", one_step=False))

    def parse_codec_state(self, data: bytes, fresh: Any) -> Any:
        return self._checked(_CODEC_STATE.validate_json(data))

    def _checked(self, codec_state: CodecState) -> CodecState:
        position, held, waiting, starts, _ = codec_state
        if held and isinstance(held, Held) != bool(self._segmenter):
            raise ValueError("the unsettled text does not fit the model")
        if self._segmenter and isinstance(held, Held):
            self._segmenter.check(held)
            held = held.text
        if position < len(held) or not len(starts) == len(waiting) <= self._max_waiting:
            raise ValueError("the waiting words do not fit the model")
        return codec_state

    def _labelled(self, words: Words, outputs: list[Array]) -> Columns:
        texts, starts = words.texts, words.starts
        if not texts:
            return Columns(words.counts, [[]] * 6)
        boundaries = [NONE] * len(texts)
        for index, boundary in words.boundaries.items():
            boundaries[index] = boundary
        ends = list(map(add, starts, map(len, texts)))
        labels, scores = self._codec.decode(outputs[0]), outputs[1].tolist()
        return Columns(words.counts, [texts, starts, ends, labels, scores, boundaries])


class OneWayTagger(_Tagger):
    """Each sentence runs from the starting state, so the sentences of a chunk run side by side."""

    def __init__(self, loader: Loader, codec: WordCodec, recipe: TagRecipe) -> None:
        super().__init__(loader, codec)
        self._runner = StepRunner(loader.graph("step", one_step=True), self._outputs)
        self.state_size = self._runner.state_size
        self._max_waiting = recipe.lookahead
        if recipe.lookahead:  # at worst, every second character ends a sentence
            self.estimate_above = 2 * STREAM_WORK // (1 + recipe.lookahead)

    def estimate_work(self, codec_state: Any, chunks: list[Chunk], cost: int) -> tuple[int, int]:
        """A flush or a line break ends a sentence, which takes the look-ahead's steps."""
        ends = sum([one.count("\n") if isinstance(one, str) else one is FLUSH for one in chunks])
        return cost + ends * self._max_waiting, 0

    def advance(
        self, arena: Arena, rows: list[int], codec_states: list[Any], inputs: list[list[Chunk]]
    ) -> StepOutput:
        words, ys, after, open_rows, state = self._step(arena, rows, codec_states, inputs)
        return StepOutput(self._labelled(words, ys), after, open_rows, state)

    def _step(
        self, arena: Arena, rows: list[int], codec_states: list[Any], inputs: list[list[Any]]
    ) -> tuple[Words, list[Array], list[Any], list[int], State | None]:
        """The words that get their labels and the graph's outputs, then the rest of an advance."""
        inputs = self._segmenter.split(codec_states, inputs) if self._segmenter else inputs
        words, lookahead = Words(), self._max_waiting
        texts, after = words.texts, []
        # A run is the steps of one sentence in this batch.
        steps: list[str | None] = []
        lengths, sources = [], []
        early: list[int] = []  # steps that only look ahead, and label nothing
        open_runs, open_rows = [], []
        for row, codec_state, chunks in zip(rows, codec_states, inputs, strict=True):
            first = start = len(texts)  # of the stream's words, and of the sentence's
            ends: list[int] = []
            position, held = words.read(codec_state, chunks, ends)
            seen, boundary = (
                len(codec_state[2]),
                codec_state[4],
            )  # the waiting words have had their steps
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
                        words.boundaries[start], boundary = boundary, NONE
                    if end is None:
                        open_runs.append(len(lengths) - 1)
                        open_rows.append(row)
                if end is not None:
                    start, seen, boundary = end, 0, SENTENCE
            if lookahead:
                waiting, starts = words.hold_back(max(start, len(texts) - lookahead))
            else:
                waiting, starts = codec_state[2:4]
            after.append((position, held, waiting, starts, boundary))
            words.counts.append(len(texts) - first)
        if not steps:
            return words, [], after, [], None

        ys, state = self._runner.run(self._codec.encode(steps), lengths, arena.gather(sources))
        if early:
            ys = [np.delete(y, early, 0) for y in ys]
        if len(open_runs) < len(lengths):
            state = state[open_runs]
        return words, ys, after, open_rows, state


class OneWayEntityTagger(OneWayTagger):
    """It takes the best label that may follow the last, and holds an entity back until it ends."""

    start: Any = (OneWayTagger.start, [])

    def __init__(self, loader: Loader, codec: WordCodec, recipe: TagRecipe) -> None:
        super().__init__(loader, codec, recipe)
        self._constraints, self._longest = Constraints(codec.labels), recipe.max_sentence_tokens

    def parse_codec_state(self, data: bytes, fresh: Any) -> Any:
        codec_state, entity = _WITH_OPEN.validate_json(data)
        labels, closed = [word[2] for word in entity], self._constraints.closed
        if len(entity) > self._longest or any(i >= len(closed) or closed[i] == i for i in labels):
            raise ValueError("the open entity does not fit the model")
        return self._checked(codec_state), entity

    def advance(
        self, arena: Arena, rows: list[int], codec_states: list[Any], inputs: list[list[Chunk]]
    ) -> StepOutput:
        words, ys, inner, rows, state = self._step(
            arena, rows, [c for c, _ in codec_states], inputs
        )
        best, scores = [y.tolist() for y in ys[:2]] or ([], [])
        rules, names, at = self._constraints, self._codec.output_labels, 0
        finals, after = [], []
        for codec_state, (_, entity), count in zip(inner, codec_states, words.counts, strict=True):
            done: list[_Open] = []
            entity = entity[:]
            for index in range(at, at := at + count):
                boundary = words.boundaries.get(index, NONE)
                if entity and (boundary or len(entity) == self._longest):
                    self._close(entity, done)
                before = entity[-1][2] if entity else rules.outside
                label, score = rules.next(before, ys[2][index], best[index], scores[index])
                entity.append((words.texts[index], words.starts[index], label, score, boundary))
                if rules.closed[label] == label:
                    self._close(entity, done)
            if entity and codec_state[4]:
                self._close(entity, done)
            finals.append([(t, s, s + len(t), names[i], *more) for t, s, i, *more in done])
            after.append((codec_state, entity))
        return StepOutput(Columns.of(Token, finals), after, rows, state)

    def _close(self, entity: list[_Open], done: list[_Open]) -> None:
        text, start, label, score, boundary = entity.pop()
        done += [*entity, (text, start, self._constraints.closed[label], score, boundary)]
        entity.clear()


class BidirectionalTagger(_Tagger):
    gives_partials, estimate_above = True, ALWAYS_ESTIMATE

    def __init__(self, loader: Loader, codec: WordCodec, recipe: TagRecipe) -> None:
        super().__init__(loader, codec)
        self._runner = WholeRunner(loader.graph("whole", one_step=False), self._outputs)
        self._max_waiting = recipe.max_sentence_tokens
        self._constraints = Constraints(codec.labels) if codec.prefixes else None

    def estimate_work(
        self, codec_state: CodecState, chunks: list[Chunk], cost: int
    ) -> tuple[int, int]:
        """Any chunk may end the open sentence, or bring a partial result for all of it."""
        _, _, waiting, _, _ = codec_state
        return cost, len(waiting) * WORD_WORK

    def advance(
        self, arena: Arena, rows: list[int], codec_states: list[Any], inputs: list[list[Chunk]]
    ) -> StepOutput:
        inputs = self._segmenter.split(codec_states, inputs) if self._segmenter else inputs
        words, longest = Words(), self._max_waiting
        lengths, after = [], []
        for codec_state, chunks in zip(codec_states, inputs, strict=True):
            first = start = len(words.texts)
            ends: list[int] = []
            position, held = words.read(codec_state, chunks, ends)
            boundary = codec_state[4]
            for end in (*ends, None):
                while (len(words.texts) if end is None else end) - start > longest:
                    lengths.append(longest)
                    words.boundaries[start] = boundary
                    start, boundary = start + longest, FORCED
                if end is not None and end > start:
                    lengths.append(end - start)
                    words.boundaries[start] = boundary
                    start, boundary = end, SENTENCE
            after.append((position, held, *words.hold_back(start), boundary))
            words.counts.append(start - first)
        ys = self._runner.run(self._codec.encode(words.texts), lengths) if lengths else []
        if self._constraints and lengths:
            self._constraints.whole(ys[2], ys[0], ys[1], lengths)
        return StepOutput(self._labelled(words, ys), after)

    def partial_results(self, codec_states: list[Any]) -> Columns:
        """What the finals would be if every stream ended here."""
        return self.advance(_NO_ARENA, [], codec_states, [[FLUSH]] * len(codec_states)).final


_NO_ARENA = Arena(0, 0)


def load(loader: Loader) -> Pipeline:
    recipe, codec = (
        TagRecipe.model_validate(loader.recipe),
        WordCodec.from_bytes(loader.files[FILE]),
    )
    if recipe.bidirectional:
        return BidirectionalTagger(loader, codec, recipe)
    return (OneWayEntityTagger if codec.prefixes else OneWayTagger)(loader, codec, recipe)
