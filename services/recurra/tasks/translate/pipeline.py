"""Serving a translator: chunks to sentences, sentences through search, and agreed text out.

A stream's carry holds its unfinished sources and how much of the first has been sent. The searches
are only a cache of work in progress: without them, the same text is simply decoded again.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter

from recurra.core.chunks import Chunk
from recurra.core.config import StreamConfig
from recurra.core.decoding import Decoding
from recurra.core.errors import TooLarge
from recurra.core.limits import MAX_SENTENCE_TOKENS
from recurra.core.results import Alternative, Boundary, Columns, Passage
from recurra.engine.beam import Beam
from recurra.engine.decode import DecodeRunner, Search
from recurra.engine.pipeline import Advance, Pipeline
from recurra.runtime.arena import Arena
from recurra.runtime.loader import Loader
from recurra.tasks import sentences
from recurra.tasks.pieces import END, Vocabulary
from recurra.tasks.sentences import Offset, Reading
from recurra.tasks.translate.recipe import SOURCE_FILE, TARGET_FILE, TranslateRecipe

_SEARCHES_A_STREAM = 32
_PIECES_ENCODED_A_TURN = 1024  # or those who are decoding would wait long for those who join


class Job(NamedTuple):
    """A sentence to translate, or a part of one that is too long."""

    ids: list[Annotated[int, Field(ge=0)]]
    separator: Annotated[str, Field(pattern=r"^(\n*| )$")]  # goes before its translation
    start: Offset
    end: Offset
    boundary: Boundary


class Carry(NamedTuple):
    decoding: Decoding
    finals_only: bool
    reading: Reading = Reading()
    jobs: Annotated[tuple[Job, ...], Field(max_length=8192)] = ()
    done: Offset = 0  # how many jobs came before these
    sent: Offset = 0  # characters of the first one's translation


_CARRY = TypeAdapter(Carry)


class Translator(Pipeline):
    def __init__(self, loader: Loader) -> None:
        self._recipe = TranslateRecipe.model_validate(loader.recipe)
        self._source = Vocabulary(loader.files[SOURCE_FILE])
        self._target = Vocabulary(loader.files[TARGET_FILE])
        encoder = loader.graph("encoder", one_step=False)
        self.runner = DecodeRunner(encoder, loader.graph("decoder", one_step=True))
        self._searches: dict[int, dict[int, Search]] = {}  # by a stream's row, then job number

    def begin(self, config: StreamConfig) -> Carry:
        decoding = config.decoding
        decoding.only("a translator", "beam", "alternatives", "max_tokens")
        if decoding.max_tokens > MAX_SENTENCE_TOKENS:
            raise TooLarge(
                f"max_tokens is {decoding.max_tokens}; the limit is {MAX_SENTENCE_TOKENS}"
            )
        return Carry(decoding._replace(beam=decoding.width(self._recipe.beam)), config.finals_only)

    def release(self, row: int) -> None:
        for search in self._searches.pop(row, {}).values():
            self.runner.leave(search)

    def parse_carry(self, data: bytes, fresh: Carry) -> Carry:
        carry = _CARRY.validate_json(data)._replace(
            decoding=fresh.decoding, finals_only=fresh.finals_only
        )
        longest, size = self._recipe.max_sentence_pieces, self._source.size
        valid = all(
            len(job.ids) <= longest and max(job.ids, default=0) < size for job in carry.jobs
        )
        if not valid or carry.reading.position < len(carry.reading.held):
            raise ValueError("the unfinished sentences do not fit the model")
        return carry

    def advance(
        self, arena: Arena, rows: list[int], carries: list[Any], inputs: list[list[Chunk]]
    ) -> Advance:
        carries = [
            self._read(c, chunks) if chunks else c
            for c, chunks in zip(carries, inputs, strict=True)
        ]
        self._start_searches(rows, carries)
        self.runner.step()
        passages: list[list[Passage]] = [[] for _ in rows]
        after = list(map(self._deliver, rows, carries, passages))
        return Advance(Columns.of(Passage, passages), after, working=[bool(c.jobs) for c in after])

    def _read(self, carry: Carry, chunks: list[Chunk]) -> Carry:
        reading, complete = sentences.read(carry.reading, chunks)
        jobs = list(carry.jobs)
        for text, start, end, line_breaks, boundary in complete:
            for ids in self._parts(self._source.encode(text)):
                space = " " if self._target.spaced and (jobs or carry.done) else ""
                jobs.append(Job(ids, "\n" * line_breaks or space, start, end, boundary))
                line_breaks, boundary = 0, Boundary.FORCED
        return carry._replace(reading=reading, jobs=tuple(jobs))

    def _parts(self, ids: list[int]) -> list[list[int]]:
        """A sentence within the model's length, split between words where it can be."""
        longest, parts = self._recipe.max_sentence_pieces, []
        while len(ids) > longest:
            between = (at for at in range(longest, 0, -1) if self._source.starts_word(ids[at]))
            cut = next(between, longest)
            parts.append(ids[:cut])
            ids = ids[cut:]
        return [*parts, ids]

    def _start_searches(self, rows: list[int], carries: list[Carry]) -> None:
        slots, hypotheses = self.runner.room()
        new: dict[tuple[int, int], Search] = {}
        x: list[int] = []
        lengths = []
        for row, carry in zip(rows, carries, strict=True):
            started = self._searches.get(row, ())
            for number, job in enumerate(carry.jobs[:_SEARCHES_A_STREAM], carry.done):
                if len(new) == slots or hypotheses <= 0 or len(x) >= _PIECES_ENCODED_A_TURN:
                    break
                if number in started or not job.ids:
                    continue
                beam, _, max_tokens = carry.decoding[:3]
                limit = max_tokens or min(3 * len(job.ids) + 10, MAX_SENTENCE_TOKENS)
                new[row, number] = Search(Beam(beam, limit, self._recipe.length_penalty, END))
                hypotheses -= beam
                x += [*job.ids, END]
                lengths.append(len(job.ids) + 1)
        if new:
            self.runner.join(list(new.values()), np.array(x), lengths)
        for (row, number), search in new.items():
            self._searches.setdefault(row, {})[number] = search

    def _deliver(self, row: int, carry: Carry, passages: list[Passage]) -> Carry:
        """Add to `passages` what has become certain, in order."""
        searches, (decoding, finals_only, reading, jobs, done, sent) = (
            self._searches.get(row, {}),
            carry,
        )
        while jobs:
            job, search = jobs[0], searches.get(done)
            if search and search.error:
                raise search.error
            boundary = Boundary.NONE if sent else job.boundary
            if not job.ids:  # only characters that the vocabulary's normalisation removes
                passages.append(Passage(job.separator, job.start, job.end, boundary, True))
            elif search and not search.beam.live:
                ended = searches.pop(done).beam.ended
                text = (job.separator + self._target.decode(ended[0].ids))[sent:]
                listed = ended[: decoding.alternatives]
                others = tuple(Alternative(self._target.decode(e.ids), e.score) for e in listed)
                verdict = True, ended[0].score, ended[0].cut_short, others
                passages.append(Passage(text, job.start, job.end, boundary, *verdict))
            else:
                agreed = search.beam.agreed() if search and not finals_only else ()
                text = job.separator + self._target.decode(agreed, whole=False) if agreed else ""
                if len(text) > sent:
                    passages.append(Passage(text[sent:], job.start, job.end, boundary))
                    sent = len(text)
                break
            jobs, done, sent = jobs[1:], done + 1, 0
        return Carry(decoding, finals_only, reading, jobs, done, sent) if passages else carry


load = Translator
