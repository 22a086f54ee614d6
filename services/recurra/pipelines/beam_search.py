"""The base of the translator's and captioner's pipelines: beam search, with streamed output.

Text is sent as soon as all of a beam's hypotheses agree on it. A stream's codec state holds its
unfinished jobs and how much of the first has been sent. The searches are only a cache of work in
progress: without them, the same text is decoded again.
"""

from abc import abstractmethod
from collections.abc import Sized
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from recurra.api.config import StreamConfig
from recurra.api.decoding import Decoding
from recurra.core.errors import TooLarge
from recurra.core.limits import MAX_SENTENCE_TOKENS
from recurra.engine.overlap import Prefix, WritesText, diverged
from recurra.engine.pipeline import StepOutput
from recurra.engine.runners.decode import DecodeRunner, Search
from recurra.engine.search.beam import Beam, Ids
from recurra.kinds.chunks import Chunk
from recurra.kinds.columns import Columns
from recurra.kinds.passages import Alternative, Passage
from recurra.kinds.tokens import Boundary
from recurra.runtime.arena import Arena
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.text.subwords import END, TARGET_FILE, Vocabulary

_SEARCHES_PER_STREAM = 32

SourceT = TypeVar("SourceT", bound=Sized)  # what is encoded: subword ids, or an image's bytes
ReaderT = TypeVar("ReaderT")  # the state of whatever splits a stream's input into sources


class Job(NamedTuple, Generic[SourceT]):
    """One source to decode, and its span in the stream. Checkpoints store these fields in order."""

    source: SourceT  # an empty source has an empty output
    separator: str  # the space or line breaks that go before its output
    start: int
    end: int
    boundary: Boundary


class SearchState(NamedTuple, Generic[SourceT, ReaderT]):
    """The codec state of a stream that is decoded by beam search."""

    decoding: Decoding
    finals_only: bool
    reader: ReaderT
    jobs: tuple[Job[SourceT], ...] = ()  # unfinished, in order
    jobs_done: int = 0  # how many jobs came before these
    chars_sent: int = 0  # of the first job's output
    prefix: Prefix | None = None  # of a resumed stream; it counts sentences as `jobs_done` does
    forcing: bool = False  # unconstrained search left the prefix, so the retry is constrained to it


class EncoderInput(NamedTuple):
    """A source as the encoder graph takes it."""

    x: Array
    default_max_tokens: int  # of the output
    step_fraction: float  # of one engine step's encoding, which is capped so that decoding goes on


class BeamSearchPipeline(WritesText[SearchState[SourceT, ReaderT]]):
    """Starts a search for each job, advances all searches by one token in each engine step, and
    delivers each stream's text in order."""

    def __init__(self, loader: Loader, beam: int, length_penalty: float, reader: ReaderT) -> None:
        self._beam, self._length_penalty, self._initial_reader = beam, length_penalty, reader
        self._target = Vocabulary(loader.files[TARGET_FILE])
        encoder = loader.graph("encoder", one_step=False)
        self.runner = DecodeRunner(encoder, loader.graph("decoder", one_step=True))
        self._searches: dict[int, dict[int, Search]] = {}  # by a stream's row, then job number

    @abstractmethod
    def _add_jobs(
        self, row: int, state: SearchState[SourceT, ReaderT], chunks: list[Chunk]
    ) -> SearchState[SourceT, ReaderT]:
        """Consume `chunks`, and add a job for each source that they complete."""

    @abstractmethod
    def _encoder_input(self, row: int, source: SourceT) -> EncoderInput | None:
        """Prepare a source for the encoder, or return None to be asked again in a later step."""

    def begin(self, config: StreamConfig) -> SearchState[SourceT, ReaderT]:
        decoding = config.decoding
        decoding.only("a model that searches", "beam", "alternatives", "max_tokens")
        if decoding.max_tokens > MAX_SENTENCE_TOKENS:
            raise TooLarge(
                f"max_tokens is {decoding.max_tokens}; the limit is {MAX_SENTENCE_TOKENS}"
            )
        decoding = decoding._replace(beam=decoding.width(self._beam))
        return SearchState(decoding, config.finals_only, self._initial_reader)

    def with_prefix(
        self, codec_state: SearchState[SourceT, ReaderT], prefix: Prefix
    ) -> SearchState[SourceT, ReaderT]:
        number = codec_state.jobs_done + prefix.sentences_before
        return codec_state._replace(prefix=Prefix(number, prefix.text))

    def release(self, row: int) -> None:
        for search in self._searches.pop(row, {}).values():
            self.runner.leave(search)

    def advance(
        self,
        arena: Arena,
        rows: list[int],
        codec_states: list[SearchState[SourceT, ReaderT]],
        inputs: list[list[Chunk]],
    ) -> StepOutput[SearchState[SourceT, ReaderT]]:
        states = [
            self._add_jobs(row, state, chunks) if chunks else state
            for row, state, chunks in zip(rows, codec_states, inputs, strict=True)
        ]
        self._start_searches(rows, states)
        self.runner.step()
        passages: list[list[Passage]] = [[] for _ in rows]
        states = list(map(self._deliver, rows, states, passages))
        is_decoding = [bool(state.jobs) for state in states]
        return StepOutput(Columns.of(Passage, passages), states, is_decoding=is_decoding)

    def _start_searches(self, rows: list[int], states: list[SearchState[SourceT, ReaderT]]) -> None:
        """Encode waiting jobs in one batch, as far as the runner's room and this step allow."""
        (slots, hypotheses), step_used = self.runner.room(), 0.0
        new: dict[tuple[int, int], Search] = {}
        parts = []
        for row, state in zip(rows, states, strict=True):
            started, width, prefix = self._searches.get(row, ()), state.decoding.beam, state.prefix
            for number, job in enumerate(state.jobs[:_SEARCHES_PER_STREAM], state.jobs_done):
                if len(new) == slots or hypotheses <= 0 or step_used >= 1:
                    break
                if number in started or not job.source:
                    continue
                if (source := self._encoder_input(row, job.source)) is None:
                    break
                default_limit = min(source.default_max_tokens, MAX_SENTENCE_TOKENS)
                limit, constraint = state.decoding.max_tokens or default_limit, None
                if state.forcing and prefix and prefix.sentences_before == number:
                    constraint = partial(self._fits_prefix, prefix.text, job.separator)
                new[row, number] = Search(Beam(width, limit, self._length_penalty, END, constraint))
                hypotheses, step_used = hypotheses - width, step_used + source.step_fraction
                parts.append(source.x)
        if new:
            self.runner.join(list(new.values()), np.concatenate(parts), list(map(len, parts)))
        for (row, number), search in new.items():
            self._searches.setdefault(row, {})[number] = search

    def _deliver(
        self, row: int, state: SearchState[SourceT, ReaderT], passages: list[Passage]
    ) -> SearchState[SourceT, ReaderT]:
        """Append a stream's newly final text to `passages`, in order, and return its next state."""
        searches, prefix, restarts = self._searches.get(row, {}), state.prefix, False
        jobs, done, sent = state.jobs, state.jobs_done, state.chars_sent
        while jobs:
            job, search = jobs[0], searches.get(done)
            if search and search.error:
                raise search.error
            resumes_here = prefix and prefix.sentences_before == done
            if search and prefix and resumes_here and self._strayed(search.beam, job, prefix.text):
                if search.beam.constraint:
                    raise diverged()
                self.runner.leave(searches.pop(done))
                restarts = True
                break
            boundary = Boundary.NONE if sent else job.boundary
            if not job.source:
                passages.append(Passage(job.separator, job.start, job.end, boundary, done=True))
            elif search and not search.beam.live:
                ended = searches.pop(done).beam.ended
                best, listed = ended[0], ended[: state.decoding.alternatives]
                text = (job.separator + self._target.decode(best.ids))[sent:]
                others = tuple(Alternative(self._target.decode(e.ids), e.score) for e in listed)
                last = Passage(text, job.start, job.end, boundary, True, best.score, best.cut_short)
                passages.append(last._replace(alternatives=others) if others else last)
            else:
                ids = search.beam.agreed() if search and not state.finals_only else ()
                text = job.separator + self._target.decode(ids, complete=False) if ids else ""
                if len(text) > sent:
                    passages.append(Passage(text[sent:], job.start, job.end, boundary))
                    sent = len(text)
                break
            jobs, done, sent = jobs[1:], done + 1, 0
        if not (passages or restarts):
            return state
        forcing = state.forcing or restarts
        return state._replace(jobs=jobs, jobs_done=done, chars_sent=sent, forcing=forcing)

    def _strayed(self, beam: Beam, job: Job[SourceT], prefix: str) -> bool:
        """Return whether a search's output can no longer start with the already delivered `prefix`.

        A resumed sentence is first searched without a constraint, since only that gives exactly the
        output of an uninterrupted stream. A constraint would free beam slots for other hypotheses.
        """
        if beam.live:
            return not self._fits_prefix(prefix, job.separator, tuple(beam.agreed()), False)
        return not (
            beam.ended and self._fits_prefix(prefix, job.separator, beam.ended[0].ids, True)
        )

    def _fits_prefix(self, prefix: str, separator: str, ids: Ids, ends: bool) -> bool:
        """Return whether a hypothesis starts with `prefix` or, unless it `ends` here, still
        could."""
        text = separator + self._target.decode(ids, complete=ends)
        return text.startswith(prefix) or (not ends and prefix.startswith(text))
