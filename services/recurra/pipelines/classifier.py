"""The pipeline base of the classifiers of text and of time series.

A sequence is all that comes between two flushes, and may be of any length. Its steps are called
words here; for a time series they are rows of measurements.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter

from recurra.core.limits import MAX_WORD_CHARS
from recurra.engine.pipeline import ALWAYS_ESTIMATE, WORD_WORK, Pipeline, StepOutput
from recurra.engine.runners.step import StepRunner
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.kinds.verdicts import Verdict
from recurra.pipelines.probabilities import probabilities_of, verdict_fields
from recurra.runtime.arena import START_ROW, Arena, State
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.text import segmentation
from recurra.text.sentences import Offset
from recurra.text.word_features import FILE, WordCodec

_Word = Annotated[str, Field(max_length=MAX_WORD_CHARS)]
_Logit = Annotated[float, Field(ge=-1e30, le=1e30)]
# How many classes make one unit of work: as a step's logits, and as a verdict's probabilities.
_LOGITS_PER_WORK, _PROBABILITIES_PER_WORK = 256, 8


class CodecState(NamedTuple):
    """A stream's unfinished sequence. Checkpoints store the fields in this order."""

    position: Offset = 0  # of the end of the input so far
    held: Annotated[str, Field(max_length=segmentation.WINDOW)] = ""  # a word that may go on
    start: Offset = 0  # of the unfinished sequence
    steps: Offset = 0  # how many of its words the network has read
    logits: tuple[_Logit, ...] = ()  # after those words
    waiting: tuple[_Word, ...] = ()  # words that wait for their window to fill


class OpenSequence:
    """A mutable copy of one sequence's codec state, with the words that this batch adds to it."""

    __slots__ = ("end", "ended", "held", "logits", "row", "start", "steps", "words")

    def __init__(self, row: int, codec_state: CodecState) -> None:
        self.end, self.held, self.start, self.steps, self.logits, waiting = codec_state
        self.row, self.words, self.ended = row, list[Any](waiting), False

    def codec_state(self) -> CodecState:
        """Freeze the sequence as its stream's next codec state."""
        fields = self.end, self.held, self.start, self.steps, self.logits, tuple(self.words)
        # Skipping the named tuple's own constructor saves about 100 ns a stream in each step.
        return tuple.__new__(CodecState, fields)


StateUpdate = tuple[Sequence[int], State | None]  # arena rows, and their new recurrent state

_CODEC_STATE = TypeAdapter(CodecState)


class Classifier(Pipeline[CodecState]):
    """Splits streams into sequences and gives each a verdict. A subclass runs the network."""

    start, gives_partials = CodecState(), True
    _max_waiting = 0  # the most words that a codec state may hold back

    def __init__(self, loader: Loader) -> None:
        self._encode, self.labels = self._load_codec(loader)
        self._step_work = 1 + len(self.labels) // _LOGITS_PER_WORK
        self._verdict_work = len(self.labels) // _PROBABILITIES_PER_WORK
        if self._verdict_work:
            self.estimate_above = ALWAYS_ESTIMATE

    def estimate_work(
        self, codec_state: CodecState, chunks: list[Chunk], cost: int
    ) -> tuple[int, int]:
        """Add the work of verdicts, which grows with the number of classes.

        Each flush brings a verdict. Any chunk may bring a partial one, or fill the window, and both
        run the network on the words that wait.
        """
        work = cost * self._step_work
        if self._verdict_work:
            work += chunks.count(FLUSH) * self._verdict_work
        return work, self._verdict_work + len(codec_state.waiting) * WORD_WORK

    def _load_codec(self, loader: Loader) -> tuple[Callable[[list[Any]], Array], list[str]]:
        """Return the function that encodes words as features, and the class labels."""
        codec = WordCodec.from_bytes(loader.files[FILE])
        return codec.encode, codec.labels

    def _split_at_flushes(
        self, row: int, codec_state: CodecState, chunks: list[Chunk]
    ) -> tuple[list[OpenSequence], CodecState | None]:
        """Return one stream's sequences, and its next codec state if the last of them has ended."""
        sequences: list[OpenSequence] = []
        sequence = None
        for after, chunk in enumerate(chunks, 1):
            if sequence is None:
                sequences.append(sequence := OpenSequence(row, codec_state))
            self._append(sequence, chunk, after < len(chunks) and chunks[after] is FLUSH)
            if chunk is FLUSH:
                codec_state = CodecState(position=sequence.end, start=sequence.end)
                sequence.ended, sequence = True, None
        return sequences, None if sequence else codec_state

    def _append(self, sequence: OpenSequence, chunk: Chunk, before_flush: bool) -> None:
        """Add a chunk to the sequence: text, pre-tokenised words, or the flush that ends it."""
        if isinstance(chunk, str):
            sequence.held += chunk
            sequence.end += len(chunk)
            if not before_flush:  # which splits all the held text anyway
                words, sequence.held = segmentation.complete_words(sequence.held)
                sequence.words += words
            return
        if sequence.held and chunk:
            sequence.words += segmentation.words_of(sequence.held)
            sequence.held = ""
        if isinstance(chunk, list):
            sequence.words += chunk
            sequence.end += len("".join(chunk)) + len(chunk)

    def parse_codec_state(self, data: bytes, fresh: CodecState) -> CodecState:
        codec_state = _CODEC_STATE.validate_json(data)
        fits = len(codec_state.logits) == (len(self.labels) if codec_state.steps else 0)
        if (
            not fits
            or len(codec_state.waiting) > self._max_waiting
            or codec_state.start > codec_state.position
        ):
            raise ValueError("the open text does not fit the model")
        return codec_state

    def advance(
        self,
        arena: Arena,
        rows: list[int],
        codec_states: list[CodecState],
        inputs: list[list[Chunk]],
    ) -> StepOutput[CodecState]:
        by_stream = list(map(self._split_at_flushes, rows, codec_states, inputs))
        sequences = [sequence for own, _ in by_stream for sequence in own if sequence.words]
        written_rows, state = self._run(arena, sequences) if sequences else ((), None)
        ended = [
            [sequence for sequence in own if sequence.ended and sequence.steps]
            for own, _ in by_stream
        ]
        after = [codec_state or own[-1].codec_state() for own, codec_state in by_stream]
        return StepOutput(self._verdicts(ended), after, written_rows, state)

    @abstractmethod
    def _run(self, arena: Arena, sequences: list[OpenSequence]) -> StateUpdate:
        """Run the network on the sequences' `words`, updating their `steps` and `logits`."""

    def _logits(self, sequences: list[OpenSequence]) -> Array:
        """Return the sequences' logits so far: [sequences, classes]."""
        return np.array([sequence.logits for sequence in sequences])

    def _verdicts(self, by_stream: list[list[OpenSequence]]) -> Columns:
        """Return a verdict for each sequence, grouped by stream."""
        sequences, labels = [sequence for own in by_stream for sequence in own], self.labels
        if not sequences:
            return Columns.of(Verdict, by_stream)
        starts, ends = (
            [sequence.start for sequence in sequences],
            [sequence.end for sequence in sequences],
        )
        fields = verdict_fields(probabilities_of(self._logits(sequences)), labels, starts, ends)
        return Columns(list(map(len, by_stream)), fields, Verdict)


class OneWayClassifier(Classifier):
    """A classifier that reads each word once, and keeps its pooled outputs in the arena."""

    partials_are_cheap = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._runner = StepRunner(loader.graph("step", one_step=True), ["logits"])
        self.state_size = self._runner.state_size

    def _run(self, arena: Arena, sequences: list[OpenSequence]) -> StateUpdate:
        lengths = [len(sequence.words) for sequence in sequences]
        x = self._encode([word for sequence in sequences for word in sequence.words])
        state = arena.gather(
            [sequence.row if sequence.steps else START_ROW for sequence in sequences]
        )
        (logits,), state = self._runner.run(x, lengths, state)
        for sequence, last in zip(sequences, logits[np.cumsum(lengths) - 1].tolist(), strict=True):
            sequence.steps, sequence.logits, sequence.words = (
                sequence.steps + len(sequence.words),
                tuple(last),
                [],
            )
        kept = [index for index, sequence in enumerate(sequences) if not sequence.ended]
        return ([sequences[index].row for index in kept], state[kept]) if kept else ((), None)

    def partial_results(self, codec_states: list[CodecState]) -> Columns:
        """Return each stream's verdict on the complete words that it has read so far."""
        return self._verdicts(
            [
                [OpenSequence(0, codec_state)] if codec_state.steps else []
                for codec_state in codec_states
            ]
        )
