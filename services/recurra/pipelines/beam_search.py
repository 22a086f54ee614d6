"""What translators and captioners share as they serve: jobs through search, and agreed text out.

A stream's carry holds its unfinished jobs and how much of the first has been sent. The searches
are only a cache of work in progress: without them, the same text is simply decoded again.
"""

from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple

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

_SEARCHES_A_STREAM = 32


class Job(NamedTuple):
    source: Any  # for an empty list, the answer is empty
    separator: str  # goes before its answer
    start: int
    end: int
    boundary: Boundary


class CodecState(NamedTuple):
    decoding: Decoding
    finals_only: bool
    reading: Any
    jobs: tuple[Any, ...] = ()
    done: int = 0  # how many jobs came before these
    sent: int = 0  # characters of the first one's answer
    prefix: Prefix | None = None  # of a resumed stream; it counts sentences as `done` does
    forcing: bool = False  # the free search has strayed from the prefix, so the next is held to it


class Encoded(NamedTuple):
    x: Array  # for the encoder
    usual_limit: int  # on the answer's tokens
    effort: float  # the share of a turn that it takes, or those who are decoding would wait long


class BeamSearchPipeline(WritesText):
    def __init__(self, loader: Loader, beam: int, length_penalty: float, reading: Any) -> None:
        self._beam, self._length_penalty, self._reading = beam, length_penalty, reading
        self._target = Vocabulary(loader.files[TARGET_FILE])
        encoder = loader.graph("encoder", one_step=False)
        self.runner = DecodeRunner(encoder, loader.graph("decoder", one_step=True))
        self._searches: dict[int, dict[int, Search]] = {}  # by a stream's row, then job number

    @abstractmethod
    def _read(self, row: int, codec_state: CodecState, chunks: list[Chunk]) -> CodecState:
        """With a job for each source that the chunks complete."""

    @abstractmethod
    def _encode(self, row: int, source: Any) -> Encoded | None:
        """None if it is to be asked again in a later turn."""

    def begin(self, config: StreamConfig) -> CodecState:
        decoding = config.decoding
        decoding.only("a model that searches", "beam", "alternatives", "max_tokens")
        if decoding.max_tokens > MAX_SENTENCE_TOKENS:
            raise TooLarge(
                f"max_tokens is {decoding.max_tokens}; the limit is {MAX_SENTENCE_TOKENS}"
            )
        decoding = decoding._replace(beam=decoding.width(self._beam))
        return CodecState(decoding, config.finals_only, self._reading)

    def with_prefix(self, codec_state: CodecState, prefix: Prefix) -> CodecState:
        return codec_state._replace(
            prefix=Prefix(codec_state.done + prefix.sentences_before, prefix.text)
        )

    def release(self, row: int) -> None:
        for search in self._searches.pop(row, {}).values():
            self.runner.leave(search)

    def advance(
        self, arena: Arena, rows: list[int], codec_states: list[Any], inputs: list[list[Chunk]]
    ) -> StepOutput:
        codec_states = [
            self._read(row, codec_state, chunks) if chunks else codec_state
            for row, codec_state, chunks in zip(rows, codec_states, inputs, strict=True)
        ]
        self._start_searches(rows, codec_states)
        self.runner.step()
        passages: list[list[Passage]] = [[] for _ in rows]
        after = list(map(self._deliver, rows, codec_states, passages))
        return StepOutput(
            Columns.of(Passage, passages), after, is_decoding=[bool(c.jobs) for c in after]
        )

    def _start_searches(self, rows: list[int], codec_states: list[CodecState]) -> None:
        (slots, hypotheses), effort = self.runner.room(), 0.0
        new: dict[tuple[int, int], Search] = {}
        parts = []
        for row, codec_state in zip(rows, codec_states, strict=True):
            started = self._searches.get(row, ())
            for number, job in enumerate(codec_state.jobs[:_SEARCHES_A_STREAM], codec_state.done):
                if len(new) == slots or hypotheses <= 0 or effort >= 1:
                    break
                if number in started or job.source == []:
                    continue
                if (encoded := self._encode(row, job.source)) is None:
                    break
                beam, _, max_tokens = codec_state.decoding[:3]
                limit = max_tokens or min(encoded.usual_limit, MAX_SENTENCE_TOKENS)
                constraint = None
                if (
                    codec_state.forcing
                    and codec_state.prefix
                    and codec_state.prefix.sentences_before == number
                ):
                    constraint = partial(self._fits_prefix, codec_state.prefix.text, job.separator)
                new[row, number] = Search(Beam(beam, limit, self._length_penalty, END, constraint))
                hypotheses, effort = hypotheses - beam, effort + encoded.effort
                parts.append(encoded.x)
        if new:
            self.runner.join(list(new.values()), np.concatenate(parts), list(map(len, parts)))
        for (row, number), search in new.items():
            self._searches.setdefault(row, {})[number] = search

    def _deliver(self, row: int, codec_state: CodecState, passages: list[Passage]) -> CodecState:
        """Add to `passages` what has become certain, in order."""
        searches, decoding, prefix = (
            self._searches.get(row, {}),
            codec_state.decoding,
            codec_state.prefix,
        )
        jobs, done, sent, restarts = codec_state.jobs, codec_state.done, codec_state.sent, False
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
            if job.source == []:
                passages.append(Passage(job.separator, job.start, job.end, boundary, True))
            elif search and not search.beam.live:
                ended = searches.pop(done).beam.ended
                text = (job.separator + self._target.decode(ended[0].ids))[sent:]
                listed = ended[: decoding.alternatives]
                others = tuple(Alternative(self._target.decode(e.ids), e.score) for e in listed)
                verdict = True, ended[0].score, ended[0].cut_short, others
                passages.append(Passage(text, job.start, job.end, boundary, *verdict))
            else:
                agreed = search.beam.agreed() if search and not codec_state.finals_only else ()
                text = job.separator + self._target.decode(agreed, complete=False) if agreed else ""
                if len(text) > sent:
                    passages.append(Passage(text[sent:], job.start, job.end, boundary))
                    sent = len(text)
                break
            jobs, done, sent = jobs[1:], done + 1, 0
        if not (passages or restarts):
            return codec_state
        forcing = codec_state.forcing or restarts
        return CodecState(
            decoding,
            codec_state.finals_only,
            codec_state.reading,
            jobs,
            done,
            sent,
            prefix,
            forcing,
        )

    def _strayed(self, beam: Beam, job: Job, prefix: str) -> bool:
        """Whether a search's answer can no longer start with `prefix`.

        A resumed sentence is first searched for freely, since only that gives the very answer of a
        stream that never moved. A constraint would free places in the beam for other hypotheses.
        """
        if beam.live:
            return not self._fits_prefix(prefix, job.separator, tuple(beam.agreed()), False)
        return not (
            beam.ended and self._fits_prefix(prefix, job.separator, beam.ended[0].ids, True)
        )

    def _fits_prefix(self, prefix: str, separator: str, ids: Ids, ends: bool) -> bool:
        text = separator + self._target.decode(ids, complete=ends)
        return text.startswith(prefix) or (not ends and prefix.startswith(text))
