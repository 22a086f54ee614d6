"""The taggers' pipelines, which split chunks into words, run the graph and output labels.

A word waits in its stream's codec state until its label is final: until the sentence ends under a
bidirectional model, and until the look-ahead has arrived under a unidirectional one.
"""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from recurra.engine.pipeline import (
    ALWAYS_ESTIMATE,
    STREAM_WORK,
    WORD_WORK,
    CodecStateT,
    Pipeline,
    StepOutput,
)
from recurra.engine.runners.step import StepRunner
from recurra.engine.runners.whole import WholeRunner
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.kinds.tokens import Token
from recurra.runtime.arena import START_ROW, Arena, State
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.tasks.tag import character_features
from recurra.tasks.tag.codec_state import (
    FORCED,
    NONE,
    SENTENCE,
    EntityTaggerState,
    EntityWord,
    PendingLine,
    TaggerInput,
    TaggerState,
    Words,
)
from recurra.tasks.tag.constraints import Constraints
from recurra.tasks.tag.recipe import TagRecipe
from recurra.tasks.tag.segmenter import Segmenter
from recurra.text.word_features import FILE, WordCodec

_JSON = ConfigDict(val_json_bytes="base64")
_TAGGER_STATE = TypeAdapter(TaggerState, config=_JSON)
_ENTITY_TAGGER_STATE = TypeAdapter(EntityTaggerState, config=_JSON)
_INITIAL_STATE = TaggerState(0, "", [], [], SENTENCE)
_new = tuple.__new__  # makes a named tuple in 115 ns, where its constructor takes 180


class _Outputs(NamedTuple):
    """The graph's outputs, with a row for each word."""

    labels: Array = np.empty(0, np.int64)  # the likeliest
    scores: Array = np.empty(0)  # their probabilities
    logits: Array = np.empty(0)  # fetched only for entities


class _Tagger(Pipeline[CodecStateT]):
    """What all taggers share: the codec, any learned segmenter, and checking restored state."""

    _max_waiting: int  # the most words that a stream can hold back

    def __init__(self, loader: Loader, codec: WordCodec) -> None:
        self._codec, self.labels = codec, list(dict.fromkeys(codec.output_labels))
        self.marks_spans = bool(codec.prefixes)
        self._outputs = ["label", "score", *["logits"] * self.marks_spans]
        self._segmenter = None
        if (characters := loader.files.get(character_features.FILE)) is not None:
            alphabet = character_features.CharacterCodec.from_bytes(characters)
            self._segmenter = Segmenter(alphabet, loader.graph("segmenter", one_step=False))

    def _checked(self, state: TaggerState) -> TaggerState:
        """Return a restored state, or raise `ValueError` if this model could not have made it."""
        held, waiting = state.held, len(state.waiting)
        if held and isinstance(held, PendingLine) != bool(self._segmenter):
            raise ValueError("the unsegmented text does not fit the model")
        if self._segmenter and isinstance(held, PendingLine):
            self._segmenter.check(held)
            held = held.text
        starts_match = len(state.waiting_starts) == waiting
        if state.position < len(held) or not starts_match or waiting > self._max_waiting:
            raise ValueError("the waiting words do not fit the model")
        return state

    def _segmented(
        self, states: list[TaggerState], inputs: list[list[Chunk]]
    ) -> Sequence[TaggerInput]:
        """Pass the inputs through the learned segmenter, if the model has one."""
        return self._segmenter.split(states, inputs) if self._segmenter else inputs

    def _tokens(self, words: Words, outputs: _Outputs) -> Columns:
        """Return the labelled words as the columns of `Token`."""
        texts, starts = words.texts, words.starts
        if not texts:
            return Columns(words.counts, [[]] * 6)
        boundaries = [NONE] * len(texts)
        for index, boundary in words.boundaries.items():
            boundaries[index] = boundary
        ends = list(map(add, starts, map(len, texts)))
        labels, scores = self._codec.decode(outputs.labels), outputs.scores.tolist()
        return Columns(words.counts, [texts, starts, ends, labels, scores, boundaries])


class _OneWay(_Tagger[CodecStateT]):
    """Runs a unidirectional model. Each sentence starts from the initial recurrent state, so the
    sentences of a chunk run side by side."""

    def __init__(self, loader: Loader, codec: WordCodec, recipe: TagRecipe) -> None:
        super().__init__(loader, codec)
        self._runner = StepRunner(loader.graph("step", one_step=True), self._outputs)
        self.state_size = self._runner.state_size
        self._max_waiting = recipe.lookahead
        if recipe.lookahead:  # at worst, every second character ends a sentence
            self.estimate_above = 2 * STREAM_WORK // (1 + recipe.lookahead)

    def estimate_work(
        self, codec_state: CodecStateT, chunks: list[Chunk], cost: int
    ) -> tuple[int, int]:
        """Add the look-ahead's extra steps for each sentence that a flush or line break ends."""
        ends = sum([one.count("\n") if isinstance(one, str) else one is FLUSH for one in chunks])
        return cost + ends * self._max_waiting, 0

    def _step(
        self, arena: Arena, rows: list[int], states: list[TaggerState], inputs: list[list[Chunk]]
    ) -> tuple[Words, _Outputs, list[TaggerState], list[int], State | None]:
        """Run the graph over the streams' new words.

        Returns the words that get a label, their outputs and the next codec states; and then the
        arena rows of the streams that are in mid-sentence, with their recurrent state.
        """
        words, lookahead = Words(), self._max_waiting
        texts, starts, counts, after = words.texts, words.starts, words.counts, []
        # A run is the steps of one sentence in this batch.
        steps: list[str | None] = []
        lengths: list[int] = []
        state_rows = []
        lookahead_steps: list[int] = []  # steps that only look ahead, and label nothing
        open_runs, open_rows = [], []
        for row, before, chunks in zip(rows, states, self._segmented(states, inputs), strict=True):
            position, held, waiting, waiting_starts, boundary = before
            # A live stream's usual input is one chunk of words in mid-sentence. This short cut
            # gives what the code after it would, in 0.4 µs a stream and not 1.0.
            if (
                len(chunks) == 1
                and type(chunk := chunks[0]) is list
                and chunk
                and not (held or boundary)
                and len(waiting) == lookahead
            ):
                count = len(chunk)
                open_runs.append(len(lengths))
                open_rows.append(row)
                state_rows.append(row)
                lengths.append(count)
                counts.append(count)
                steps += chunk
                if lookahead:
                    texts += waiting
                    starts += waiting_starts
                texts += chunk
                for word in chunk:
                    starts.append(position)
                    position += len(word) + 1
                if lookahead:
                    waiting, waiting_starts = words.hold_back(-lookahead)
                after.append(_new(TaggerState, (position, held, waiting, waiting_starts, NONE)))
                continue
            first = start = len(texts)  # of the stream's words, and of the sentence's
            ends: list[int] = []
            position, held = words.read(before, chunks, ends)
            seen = len(waiting)  # waiting words have been run
            for end in (*ends, None):
                new: list[str | None] = [*texts[start + seen : end]]
                if end is not None and (new or seen):
                    new += [None] * lookahead
                if new:
                    lengths.append(len(new))
                    state_rows.append(row if seen or not boundary else START_ROW)
                    unlabelled = lookahead - seen
                    if unlabelled:
                        lookahead_steps += range(len(steps), len(steps) + min(unlabelled, len(new)))
                    steps += new
                    if boundary and len(new) > unlabelled:
                        words.boundaries[start], boundary = boundary, NONE
                    if end is None:
                        open_runs.append(len(lengths) - 1)
                        open_rows.append(row)
                if end is not None:
                    start, seen, boundary = end, 0, SENTENCE
            if lookahead:
                waiting, waiting_starts = words.hold_back(max(start, len(texts) - lookahead))
            after.append(_new(TaggerState, (position, held, waiting, waiting_starts, boundary)))
            counts.append(len(texts) - first)
        if not steps:
            return words, _Outputs(), after, [], None

        ys, state = self._runner.run(self._codec.encode(steps), lengths, arena.gather(state_rows))
        if lookahead_steps:
            ys = [np.delete(y, lookahead_steps, 0) for y in ys]
        if len(open_runs) < len(lengths):
            state = state[open_runs]
        return words, _Outputs(*ys), after, open_rows, state


class OneWayTagger(_OneWay[TaggerState]):
    """Outputs each word's likeliest label as soon as the look-ahead has arrived."""

    start = _INITIAL_STATE

    def parse_codec_state(self, data: bytes, fresh: TaggerState) -> TaggerState:
        return self._checked(_TAGGER_STATE.validate_json(data))

    def advance(
        self,
        arena: Arena,
        rows: list[int],
        codec_states: list[TaggerState],
        inputs: list[list[Chunk]],
    ) -> StepOutput[TaggerState]:
        words, outputs, after, open_rows, state = self._step(arena, rows, codec_states, inputs)
        return StepOutput(self._tokens(words, outputs), after, open_rows, state)


class OneWayEntityTagger(_OneWay[EntityTaggerState]):
    """Chooses the likeliest label that may follow the last, and holds an entity until it ends."""

    start = EntityTaggerState(_INITIAL_STATE, [])

    def __init__(self, loader: Loader, codec: WordCodec, recipe: TagRecipe) -> None:
        super().__init__(loader, codec, recipe)
        self._constraints, self._longest = Constraints(codec.labels), recipe.max_sentence_tokens

    def parse_codec_state(self, data: bytes, fresh: EntityTaggerState) -> EntityTaggerState:
        tagger, entity = _ENTITY_TAGGER_STATE.validate_json(data)
        labels, closed = [word.label for word in entity], self._constraints.closed
        if len(entity) > self._longest or any(i >= len(closed) or closed[i] == i for i in labels):
            raise ValueError("the open entity does not fit the model")
        return EntityTaggerState(self._checked(tagger), entity)

    def advance(
        self,
        arena: Arena,
        rows: list[int],
        codec_states: list[EntityTaggerState],
        inputs: list[list[Chunk]],
    ) -> StepOutput[EntityTaggerState]:
        taggers = [one.tagger for one in codec_states]
        words, outputs, taggers, open_rows, state = self._step(arena, rows, taggers, inputs)
        best, scores, logits = outputs.labels.tolist(), outputs.scores.tolist(), outputs.logits
        rules, at = self._constraints, 0
        finals, after = [], []
        for tagger, before, count in zip(taggers, codec_states, words.counts, strict=True):
            entity, done = before.entity[:], list[EntityWord]()
            for index in range(at, at := at + count):
                boundary = words.boundaries.get(index, NONE)
                if entity and (boundary or len(entity) == self._longest):
                    self._cut_short(entity, done)
                previous = entity[-1].label if entity else rules.outside
                label, score = rules.next(previous, logits[index], best[index], scores[index])
                text, start = words.texts[index], words.starts[index]
                entity.append(EntityWord(text, start, label, score, boundary))
                if rules.closed[label] == label:
                    done += entity
                    entity.clear()
            if entity and tagger.boundary:
                self._cut_short(entity, done)
            finals.append([self._token(word) for word in done])
            after.append(EntityTaggerState(tagger, entity))
        return StepOutput(Columns.of(Token, finals), after, open_rows, state)

    def _token(self, word: EntityWord) -> tuple[str, int, int, str, float, int]:
        """Return a word as the fields of `Token`."""
        text, start, label, score, boundary = word
        return text, start, start + len(text), self._codec.output_labels[label], score, boundary

    def _cut_short(self, entity: list[EntityWord], done: list[EntityWord]) -> None:
        """Move an unfinished entity to `done`, with its last word relabelled to end it."""
        last = entity.pop()
        done += [*entity, last._replace(label=self._constraints.closed[last.label])]
        entity.clear()


class BidirectionalTagger(_Tagger[TaggerState]):
    """Labels each sentence once it has ended, and gives partial results until then."""

    start = _INITIAL_STATE
    gives_partials, estimate_above = True, ALWAYS_ESTIMATE

    def __init__(self, loader: Loader, codec: WordCodec, recipe: TagRecipe) -> None:
        super().__init__(loader, codec)
        self._runner = WholeRunner(loader.graph("whole", one_step=False), self._outputs)
        self._max_waiting = recipe.max_sentence_tokens
        self._constraints = Constraints(codec.labels) if codec.prefixes else None

    def parse_codec_state(self, data: bytes, fresh: TaggerState) -> TaggerState:
        return self._checked(_TAGGER_STATE.validate_json(data))

    def estimate_work(
        self, codec_state: TaggerState, chunks: list[Chunk], cost: int
    ) -> tuple[int, int]:
        """Count the waiting words as overhead, since any chunk may cause them all to be run."""
        return cost, len(codec_state.waiting) * WORD_WORK

    def advance(
        self,
        arena: Arena,
        rows: list[int],
        codec_states: list[TaggerState],
        inputs: list[list[Chunk]],
    ) -> StepOutput[TaggerState]:
        words, longest = Words(), self._max_waiting
        lengths, after = [], []
        for before, chunks in zip(codec_states, self._segmented(codec_states, inputs), strict=True):
            first = start = len(words.texts)
            ends: list[int] = []
            position, held = words.read(before, chunks, ends)
            boundary = before.boundary
            for end in (*ends, None):
                while (len(words.texts) if end is None else end) - start > longest:
                    lengths.append(longest)
                    words.boundaries[start] = boundary
                    start, boundary = start + longest, FORCED
                if end is not None and end > start:
                    lengths.append(end - start)
                    words.boundaries[start] = boundary
                    start, boundary = end, SENTENCE
            after.append(TaggerState(position, held, *words.hold_back(start), boundary))
            words.counts.append(start - first)
        ys = self._runner.run(self._codec.encode(words.texts), lengths) if lengths else []
        outputs = _Outputs(*ys)
        if self._constraints and lengths:
            self._constraints.repair(outputs.logits, outputs.labels, outputs.scores, lengths)
        return StepOutput(self._tokens(words, outputs), after)

    def partial_results(self, codec_states: list[TaggerState]) -> Columns:
        """Return what the finals would be if every stream ended here."""
        return self.advance(_NO_ARENA, [], codec_states, [[FLUSH]] * len(codec_states)).final


_NO_ARENA = Arena(0, 0)


def load(loader: Loader) -> OneWayTagger | OneWayEntityTagger | BidirectionalTagger:
    """Return the pipeline that suits a stored tagger."""
    recipe = TagRecipe.model_validate(loader.recipe)
    codec = WordCodec.from_bytes(loader.files[FILE])
    if recipe.bidirectional:
        return BidirectionalTagger(loader, codec, recipe)
    if codec.prefixes:
        return OneWayEntityTagger(loader, codec, recipe)
    return OneWayTagger(loader, codec, recipe)
