"""Serving a classifier. A text is all that comes between two flushes, and may be of any length.

A one-way model keeps its pooled outputs in its state. A bidirectional one reads a window of words
at a time, and keeps the sum of the windows' logits, each weighted by its length.
"""

from abc import abstractmethod
from collections.abc import Callable
from operator import add
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter

from recurra.core.limits import MAX_WORD_CHARS
from recurra.engine.pipeline import ALWAYS_ESTIMATE, WORD_WORK, Pipeline, StepOutput
from recurra.engine.runners.step import StepRunner
from recurra.engine.runners.whole import WholeRunner
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.kinds.verdicts import Verdict
from recurra.pipelines.probabilities import probabilities_of, verdict_fields
from recurra.runtime.arena import START_ROW, Arena
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.tasks.classify.recipe import ClassifyRecipe
from recurra.text import segmentation
from recurra.text.sentences import Offset
from recurra.text.word_features import FILE, WordCodec

_Word = Annotated[str, Field(max_length=MAX_WORD_CHARS)]
_Logit = Annotated[float, Field(ge=-1e30, le=1e30)]
# How many classes make one unit of work: as a step's logits, and as a verdict's probabilities.
_LOGITS_A_WORK, _PROBABILITIES_A_WORK = 256, 8


class CodecState(NamedTuple):
    position: Offset = 0
    held: Annotated[str, Field(max_length=segmentation.WINDOW)] = ""  # not yet a settled word
    start: Offset = 0  # of the open text
    read: Offset = 0  # how many of its words the network has read
    logits: tuple[_Logit, ...] = ()  # for those
    waiting: tuple[_Word, ...] = ()  # for their window to fill


class Text:
    """The part of one text that a batch has."""

    __slots__ = ("end", "ended", "held", "logits", "read", "row", "start", "words")

    def __init__(self, row: int, codec_state: CodecState) -> None:
        self.end, self.held, self.start, self.read, self.logits, waiting = codec_state
        self.row, self.words, self.ended = row, list[Any](waiting), False

    def codec_state(self) -> CodecState:
        fields = self.end, self.held, self.start, self.read, self.logits, tuple(self.words)
        return tuple.__new__(CodecState, fields)


_CODEC_STATE = TypeAdapter(CodecState)


class _Classifier(Pipeline):
    start, gives_partials = CodecState(), True
    _max_waiting = 0

    def __init__(self, loader: Loader) -> None:
        self._encode, self.labels = self._codec(loader)
        self._step_work = 1 + len(self.labels) // _LOGITS_A_WORK
        self._verdict_work = len(self.labels) // _PROBABILITIES_A_WORK
        if self._verdict_work:
            self.estimate_above = ALWAYS_ESTIMATE

    def estimate_work(
        self, codec_state: CodecState, chunks: list[Chunk], cost: int
    ) -> tuple[int, int]:
        """Each flush brings a verdict on every class. Any chunk may bring a partial one, or fill
        the window, and both run the network on the words that wait."""
        work = cost * self._step_work
        if self._verdict_work:
            work += chunks.count(FLUSH) * self._verdict_work
        return work, self._verdict_work + len(codec_state.waiting) * WORD_WORK

    def _codec(self, loader: Loader) -> tuple[Callable[[list[Any]], Array], list[str]]:
        codec = WordCodec.from_bytes(loader.files[FILE])
        return codec.encode, codec.labels

    def _read(
        self, row: int, codec_state: CodecState, chunks: list[Chunk]
    ) -> tuple[list[Text], CodecState | None]:
        """One stream's texts, and its next carry if the last of them has ended."""
        texts: list[Text] = []
        text = None
        for after, chunk in enumerate(chunks, 1):
            if text is None:
                texts.append(text := Text(row, codec_state))
            self._add(text, chunk, after < len(chunks) and chunks[after] is FLUSH)
            if chunk is FLUSH:
                codec_state = tuple.__new__(CodecState, (text.end, "", text.end, 0, (), ()))
                text.ended, text = True, None
        return texts, None if text else codec_state

    def _add(self, text: Text, chunk: Chunk, last: bool) -> None:
        if isinstance(chunk, str):
            text.held += chunk
            text.end += len(chunk)
            if not last:
                words, text.held = segmentation.complete_words(text.held)
                text.words += words
            return
        if text.held and chunk:
            text.words += segmentation.words_of(text.held)
            text.held = ""
        if isinstance(chunk, list):
            text.words += chunk
            text.end += len("".join(chunk)) + len(chunk)

    def parse_codec_state(self, data: bytes, fresh: CodecState) -> CodecState:
        codec_state = _CODEC_STATE.validate_json(data)
        fits = len(codec_state.logits) == (len(self.labels) if codec_state.read else 0)
        if (
            not fits
            or len(codec_state.waiting) > self._max_waiting
            or codec_state.start > codec_state.position
        ):
            raise ValueError("the open text does not fit the model")
        return codec_state

    def advance(
        self, arena: Arena, rows: list[int], codec_states: list[Any], inputs: list[list[Chunk]]
    ) -> StepOutput:
        by_stream = list(map(self._read, rows, codec_states, inputs))
        texts = [text for own, _ in by_stream for text in own if text.words]
        written = self._run(arena, texts) if texts else ()
        ended = [[text for text in own if text.ended and text.read] for own, _ in by_stream]
        after = [codec_state or own[-1].codec_state() for own, codec_state in by_stream]
        return StepOutput(self._verdicts(ended), after, *written)

    @abstractmethod
    def _run(self, arena: Arena, texts: list[Text]) -> tuple[Any, ...]:
        """Move words into each text's `read` and `logits`. Gives the rows and state to commit."""

    def _logits(self, texts: list[Text]) -> Any:
        return np.array([text.logits for text in texts])

    def _verdicts(self, by_stream: list[list[Text]]) -> Columns:
        texts, labels = [text for own in by_stream for text in own], self.labels
        if not texts:
            return Columns.of(Verdict, by_stream)
        starts, ends = [text.start for text in texts], [text.end for text in texts]
        fields = verdict_fields(probabilities_of(self._logits(texts)), labels, starts, ends)
        return Columns(list(map(len, by_stream)), fields, Verdict)


class OneWayClassifier(_Classifier):
    partials_are_cheap = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._runner = StepRunner(loader.graph("step", one_step=True), ["logits"])
        self.state_size = self._runner.state_size

    def _run(self, arena: Arena, texts: list[Text]) -> tuple[Any, ...]:
        lengths = [len(text.words) for text in texts]
        x = self._encode([word for text in texts for word in text.words])
        state = arena.gather([text.row if text.read else START_ROW for text in texts])
        (logits,), state = self._runner.run(x, lengths, state)
        for text, last in zip(texts, logits[np.cumsum(lengths) - 1].tolist(), strict=True):
            text.read, text.logits, text.words = text.read + len(text.words), tuple(last), []
        kept = [index for index, text in enumerate(texts) if not text.ended]
        return ([texts[index].row for index in kept], state[kept]) if kept else ()

    def partial_results(self, codec_states: list[Any]) -> Columns:
        """The verdict on the words that are settled."""
        return self._verdicts(
            [[Text(0, codec_state)] if codec_state.read else [] for codec_state in codec_states]
        )


class BidirectionalClassifier(_Classifier):
    estimate_above = ALWAYS_ESTIMATE

    def __init__(self, loader: Loader, recipe: ClassifyRecipe) -> None:
        super().__init__(loader)
        self._runner = WholeRunner(loader.graph("whole", one_step=False), [], ["logits"])
        self._max_waiting = recipe.window_words

    def _run(self, arena: Arena, texts: list[Text]) -> tuple[Any, ...]:
        size, owners, lengths = self._max_waiting, [], []
        words: list[str] = []
        for text in texts:
            ready = len(text.words) if text.ended else len(text.words) // size * size
            for start in range(0, ready, size):
                owners.append(text)
                lengths.append(min(size, ready - start))
            words += text.words[:ready]
            del text.words[:ready]
        if words:
            (logits,) = self._runner.run(self._encode(words), lengths)
            weighted = (logits * np.array(lengths)[:, None]).tolist()
            for text, length, row in zip(owners, lengths, weighted, strict=True):
                text.logits = tuple(map(add, text.logits, row) if text.read else row)
                text.read += length
        return ()

    def _logits(self, texts: list[Text]) -> Any:
        return super()._logits(texts) / np.array([[text.read] for text in texts])

    def partial_results(self, codec_states: list[Any]) -> Columns:
        """What the verdict would be if every stream ended here."""
        flushes: list[list[Chunk]] = [[FLUSH] if c.start < c.position else [] for c in codec_states]
        return self.advance(_NO_ARENA, [0] * len(codec_states), codec_states, flushes).final


_NO_ARENA = Arena(0, 0)


def load(loader: Loader) -> Pipeline:
    recipe = ClassifyRecipe.model_validate(loader.recipe)
    return (
        BidirectionalClassifier(loader, recipe)
        if recipe.bidirectional
        else OneWayClassifier(loader)
    )
