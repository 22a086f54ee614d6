"""Serving a language model: it reads lines, and either scores them or writes on after a flush.

State runs on from line to line, and starts afresh after a flush. The network is always one token
behind: `last` is the id that it has yet to read. Checkpoints are made only at rest, so a stream
that resumes writes its text again, and the seed makes that the same text.
"""

from functools import cached_property
from itertools import chain
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter

from recurra.api.config import StreamConfig
from recurra.api.decoding import Decoding
from recurra.engine.overlap import Prefix, WritesText, diverged
from recurra.engine.pipeline import StepOutput
from recurra.engine.runners.step import StepRunner
from recurra.engine.search import sampling
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.kinds.passages import Passage
from recurra.kinds.tokens import Boundary, Token
from recurra.runtime.arena import START_ROW, Arena
from recurra.runtime.cuda.device_view import concatenate
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.tasks.generate import codec, lines
from recurra.tasks.generate.generated_text import GeneratedText
from recurra.tasks.generate.recipe import GenerateRecipe
from recurra.text.sentences import Offset
from recurra.text.subwords import END

_SAMPLING = "max_tokens", "temperature", "top_k", "top_p", "stop", "seed"
# A turn is short, so that no stream waits long for another's.
_READ_A_STREAM, _READ_A_TURN, _WRITTEN_A_TURN = 32, 1024, 4
_HEAD_SCORES = 2**18  # in one run, so that they stay in the CPU's cache


class Rest(NamedTuple):
    """All that a stream holds when it has no work."""

    position: Offset = 0
    held: Annotated[str, Field(max_length=lines.LONGEST)] = ""  # a line that has not ended
    start: Offset = 0  # of the input since the last flush
    answered: bool = False  # whether any prompt has been
    forced: bool = False  # whether `held` is the rest of a line that was cut
    last: Annotated[int, Field(ge=0)] = END
    fresh: bool = True  # the state is the starting one, whatever its row holds


class Line(NamedTuple):
    text: str
    ids: list[int]
    start: int  # of the line if it is scored, and otherwise of its prompt
    end: int
    forced: bool
    flushed: bool


class CodecState(NamedTuple):
    decoding: Decoding
    finals_only: bool
    rest: Rest = Rest()
    lines: tuple[Line, ...] = ()  # complete, and not yet answered
    read: int = 0  # of the first one's ids
    scores: tuple[float, ...] = ()  # of those, if it is scored
    draft: GeneratedText | None = None
    prefix: Prefix | None = None  # of a resumed stream, until that text's draft begins


class _Work:
    """A carry that may be changed, for one turn."""

    __slots__ = (
        "codec_state",
        "draft",
        "fresh",
        "last",
        "lines",
        "out",
        "prefix",
        "read",
        "row",
        "scores",
    )

    def __init__(self, row: int, codec_state: CodecState) -> None:
        self.row, self.codec_state, self.out = row, codec_state, list[Passage]()
        self.last, self.fresh = codec_state.rest[-2:]
        self.lines, self.read, self.scores, self.draft, self.prefix = codec_state[3:]

    def next_line(self) -> None:
        if self.lines[0].flushed:
            self.last, self.fresh = END, True
        self.lines, self.read, self.scores, self.draft = self.lines[1:], 0, (), None

    def done(self) -> CodecState:
        decoding, finals_only, rest = self.codec_state[:3]
        rest = tuple.__new__(Rest, (*rest[:-2], self.last, self.fresh))
        work = self.lines, self.read, self.scores, self.draft, self.prefix
        return tuple.__new__(CodecState, (decoding, finals_only, rest, *work))


_REST = TypeAdapter(Rest)


class Generator(WritesText):
    def __init__(self, loader: Loader) -> None:
        self._max_tokens = GenerateRecipe.model_validate(loader.recipe).max_tokens
        self._codec = codec.load(loader.files)
        self._runner = StepRunner(loader.graph("step", one_step=True), ["y"])
        self._head, self.state_size = loader.graph("head", one_step=True), self._runner.state_size
        self._joins = np.array([not one[:1].isspace() for one in self._codec.token_bytes])
        self._head_rows = max(1, _HEAD_SCORES // len(self._joins))

    def begin(self, config: StreamConfig) -> CodecState:
        decoding = config.decoding
        if decoding.score_only:
            decoding.only("scoring", "score_only")
        else:
            decoding.only("a language model", *_SAMPLING)
        limit = decoding.max_tokens or self._max_tokens
        return CodecState(decoding._replace(max_tokens=limit), config.finals_only)

    def with_prefix(self, codec_state: CodecState, prefix: Prefix) -> CodecState:
        return codec_state._replace(prefix=prefix)

    def dump_codec_state(self, codec_state: CodecState) -> bytes:
        return super().dump_codec_state(codec_state.rest)

    def parse_codec_state(self, data: bytes, fresh: CodecState) -> CodecState:
        rest = _REST.validate_json(data)
        if rest.last >= len(self._joins) or rest.start + len(rest.held) > rest.position:
            raise ValueError("the unfinished line does not fit the model")
        return fresh._replace(rest=rest)

    def advance(
        self, arena: Arena, rows: list[int], codec_states: list[Any], inputs: list[list[Chunk]]
    ) -> StepOutput:
        works = [
            _Work(row, self._take(codec_state, chunks) if chunks else codec_state)
            for row, codec_state, chunks in zip(rows, codec_states, inputs, strict=True)
        ]
        busy = [work for work in works if work.lines]
        state = arena.gather([START_ROW if w.fresh else w.row for w in busy]) if busy else None
        if busy:
            state = self._write(busy, self._read(busy, state))
        finals, after = Columns.of(Passage, [w.out for w in works]), [w.done() for w in works]
        is_decoding = [bool(work.lines) for work in works]
        return StepOutput(finals, after, [work.row for work in busy], state, is_decoding)

    def _take(self, codec_state: CodecState, chunks: list[Chunk]) -> CodecState:
        """Cut the input into lines. Ready words count as text with a space after each."""
        position, held, start, answered, forced, *network = codec_state.rest
        scoring, encode, taken = (
            codec_state.decoding.score_only,
            self._codec.encode,
            list(codec_state.lines),
        )
        for chunk in chunks:
            assert not isinstance(chunk, bytes)
            at = position - len(held)
            if chunk is not FLUSH:
                new = chunk if isinstance(chunk, str) else " ".join([*chunk, ""])
                complete, held = lines.cut(held + new)
                for text in complete:
                    taken.append(Line(text, encode(text), at, at := at + len(text), forced, False))
                    forced = not text.endswith("\n")
                position += len(new)
                continue
            if scoring and position > start:
                ids = encode(held + "\n") if held else []
                taken.append(Line(held, ids, at, position, forced, True))
            elif not scoring and (position > start or not answered):
                # A piece holds the space before it, so a last space is left for the model to write.
                taken.append(
                    Line(held, encode(held.removesuffix(" ")), start, position, False, True)
                )
            held, start, answered, forced = "", position, True, False
        rest = tuple.__new__(Rest, (position, held, start, answered, forced, *network))
        return codec_state._replace(rest=rest, lines=tuple(taken))

    def _read(self, busy: list[_Work], state: Any) -> Any:
        """Move each stream on through its first line."""
        places, parts, room = [], [], _READ_A_TURN
        for place, work in enumerate(busy):
            if ids := work.lines[0].ids[work.read : work.read + min(room, _READ_A_STREAM)]:
                places.append(place)
                parts.append(ids)
                room -= len(ids)
        if places:
            readers, lengths = [busy[place] for place in places], list(map(len, parts))
            x = [i for w, ids in zip(readers, parts, strict=True) for i in (w.last, *ids[:-1])]
            (y,), after = self._runner.run(np.array(x), lengths, state[places])
            state = _replaced(state, places, after)
            scored = np.repeat([work.codec_state.decoding.score_only for work in readers], lengths)
            scores = iter(self._scores(y[scored], np.fromiter(chain(*parts), np.int64)[scored]))
            for work, ids in zip(readers, parts, strict=True):
                work.last, work.fresh, work.read = ids[-1], False, work.read + len(ids)
                if work.codec_state.decoding.score_only:
                    work.scores += tuple([next(scores) for _ in ids])
        for work in busy:
            if work.draft is None and work.read == len(work.lines[0].ids):
                self._end_line(work)
        return state

    def _end_line(self, work: _Work) -> None:
        text, ids, start, end, forced, flushed = work.lines[0]
        if work.codec_state.decoding.score_only and ids:
            names, spans = self._codec.names, self._codec.spans(text, ids)
            tokens = tuple(
                Token(text[a:b], start + a, start + b, names[i], score, Boundary.NONE)
                for (a, b), i, score in zip(spans, ids, work.scores, strict=True)
            )
            boundary = Boundary.FORCED if forced else Boundary.SENTENCE
            work.out.append(
                Passage(text, start, end, boundary, True, sum(work.scores), tokens=tokens)
            )
        if flushed and not work.codec_state.decoding.score_only:
            line_starts = self._codec.adds_spaces and work.last == END
            work.draft = GeneratedText(drops_space=line_starts or text.endswith(" "))
            if (prefix := work.prefix) and prefix.sentences_before:
                work.prefix = Prefix(prefix.sentences_before - 1, prefix.text)
            elif prefix:
                work.draft, work.prefix = work.draft._replace(forced=prefix.text), None
        else:
            work.next_line()

    def _write(self, busy: list[_Work], state: Any) -> Any:
        """Choose the next few tokens of each draft."""
        everyone = places = [place for place, work in enumerate(busy) if work.draft]
        written, spaces = self._codec.token_bytes, self._codec.adds_spaces
        for _ in range(_WRITTEN_A_TURN):
            if not places:
                break
            writers, all_write = [busy[place] for place in places], len(places) == len(busy)
            x, ones = np.array([work.last for work in writers]), [1] * len(writers)
            (y,), after = self._runner.run(x, ones, state if all_write else state[places])
            state = after if all_write else _replaced(state, places, after)
            going_on = []
            for place, work, (chosen, score) in zip(
                places, writers, self._sample(writers, y), strict=True
            ):
                settings = work.codec_state.decoding
                assert work.draft
                work.draft = draft = work.draft.grown(written[chosen], score, settings.stop, spaces)
                work.last, work.fresh = chosen, False
                if not draft.stopped and draft.tokens < settings.max_tokens:
                    going_on.append(place)
            places = going_on
        unfinished = set(places)
        for place in everyone:
            _deliver(busy[place], place not in unfinished)
        return state

    def _sample(self, writers: list[_Work], y: Array) -> list[tuple[int, float]]:
        settings = [work.codec_state.decoding for work in writers]
        drafts = [work.draft for work in writers if work.draft]
        chances = sampling.uniform([one.seed for one in settings], [one.tokens for one in drafts])
        chosen: list[tuple[int, float]] = []
        for part in self._parts(len(y)):
            scores = self._log_probabilities(y[part])
            for row, draft in enumerate(drafts[part]):
                if draft.drops_space and not draft.tokens:  # the prompt's last word is complete
                    scores[row] = np.where(self._joins, -np.inf, np.maximum(scores[row], -80))
            ids = sampling.choose(scores, settings[part], chances[part])
            for row, draft in enumerate(drafts[part]):
                if draft.forced:
                    ids[row] = self._forced_choice(draft, ids[row])
            chosen += zip(ids.tolist(), scores[np.arange(len(ids)), ids].tolist(), strict=True)
        return chosen

    def _forced_choice(self, draft: GeneratedText, sampled: int) -> int:
        """Keep a resumed text on what was delivered. At the same precision, `sampled` is on it."""
        spaces = self._codec.adds_spaces
        if draft.follows(self._codec.token_bytes[sampled], spaces):
            return sampled
        if (token := draft.forced_token(self._ids_by_bytes, spaces)) is None:
            raise diverged()
        return token

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, int]:
        return {written: token for token, written in enumerate(self._codec.token_bytes)}

    def _scores(self, y: Array, ids: Array) -> list[float]:
        found: list[float] = []
        for part in self._parts(len(y)):
            scores = self._log_probabilities(y[part])
            found += scores[np.arange(len(scores)), ids[part]].tolist()
        return found

    def _parts(self, count: int) -> list[slice]:
        return [slice(at, at + self._head_rows) for at in range(0, count, self._head_rows)]

    def _log_probabilities(self, y: Array) -> Array:
        scores: Array = self._head.run(["scores"], {"y": y})[0]
        if not np.isfinite(scores[:, 0]).all():  # one bad logit spoils its whole row
            raise FloatingPointError("the language model's scores are not finite")
        return scores


def _replaced(state: Any, places: list[int], new: Any) -> Any:
    """A copy with new rows in `places`. It indexes alone, so the rows may be on a device."""
    order = np.arange(len(state))
    order[places] = np.arange(len(state), len(state) + len(places))
    return concatenate([state, new])[order]


def _deliver(work: _Work, done: bool) -> None:
    draft, line, stops = work.draft, work.lines[0], work.codec_state.decoding.stop
    assert draft
    boundary = Boundary.NONE if draft.sent else Boundary.SENTENCE
    if done and draft.forced:
        raise diverged()
    if done:
        verdict = True, draft.score, bool(stops) and not draft.stopped
        work.out.append(Passage(draft.unsent, line.start, line.end, boundary, *verdict))
        work.next_line()
    elif not work.codec_state.finals_only and (count := draft.certain(stops)):
        work.out.append(Passage(draft.unsent[:count], line.start, line.end, boundary))
        work.draft = draft._replace(unsent=draft.unsent[count:], sent=True)
