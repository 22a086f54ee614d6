"""The language model's pipeline: it reads lines, and scores them or generates text after a flush.

Recurrent state runs on from line to line, and is reset after a flush. The network is always one
token behind: `last_id` is the token that it has yet to read. Checkpoints are made only while a
stream is idle, so one that resumes generates its text again, and the seed makes that the same text.
"""

from functools import cached_property
from itertools import chain, islice
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter

from recurra.api.config import StreamConfig
from recurra.api.decoding import Decoding
from recurra.engine.overlap import Prefix, WritesText, diverged
from recurra.engine.pipeline import StepOutput, to_json
from recurra.engine.runners.step import StepRunner
from recurra.engine.search import sampling
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.kinds.passages import Passage
from recurra.kinds.tokens import Boundary, Token
from recurra.runtime.arena import START_ROW, Arena, State
from recurra.runtime.cuda.device_view import concatenate
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.tasks.generate import codec, lines
from recurra.tasks.generate.generated_text import GeneratedText
from recurra.tasks.generate.recipe import GenerateRecipe
from recurra.text.sentences import Offset, chunk_text
from recurra.text.subwords import END

_SAMPLING = "max_tokens", "temperature", "top_k", "top_p", "stop", "seed"
# An engine step is kept short, so that no stream waits long for another's tokens.
_PREFILL_PER_STREAM, _PREFILL_PER_STEP, _DECODE_PER_STEP = 32, 1024, 4
_HEAD_SCORES = 2**18  # in one run of the head, so that they stay in the CPU's cache


class IdleState(NamedTuple):
    """All that a stream holds when it has no work. Checkpoints store the fields in this order."""

    position: Offset = 0  # how many characters have arrived
    held: Annotated[str, Field(max_length=lines.LONGEST)] = ""  # a line that has not ended
    start: Offset = 0  # of the input since the last flush
    answered: bool = False  # whether any prompt has been answered
    forced: bool = False  # whether `held` is the rest of an overlong line that was cut
    last_id: Annotated[int, Field(ge=0)] = END
    fresh: bool = True  # the recurrent state is the initial one, whatever the arena row holds


class Line(NamedTuple):
    """A complete line of input, to score or to read as part of a prompt."""

    text: str
    ids: list[int]
    start: int  # of the line if it is scored, and otherwise of its prompt
    end: int
    forced: bool  # it continues an overlong line that was cut
    flushed: bool  # a flush ended it


class CodecState(NamedTuple):
    """A stream's settings, its idle state, and its work in progress."""

    decoding: Decoding
    finals_only: bool
    idle: IdleState = IdleState()
    lines: tuple[Line, ...] = ()  # complete, and not yet answered
    ids_read: int = 0  # of the first line
    scores: tuple[float, ...] = ()  # of those ids, if the line is scored
    generated: GeneratedText | None = None
    prefix: Prefix | None = None  # of a resumed stream, until generation of that text begins


class _Stream:
    """A mutable copy of a stream's codec state, and its output, during one engine step."""

    def __init__(self, row: int, state: CodecState) -> None:
        self.row, self.passages, self._idle = row, list[Passage](), state.idle
        self.decoding, self.finals_only = state.decoding, state.finals_only
        self.last_id, self.fresh = state.idle.last_id, state.idle.fresh
        self.lines, self.ids_read, self.scores = state.lines, state.ids_read, state.scores
        self.generated, self.prefix = state.generated, state.prefix

    def next_line(self) -> None:
        """Drop the first line, and reset the recurrent state if a flush ended it."""
        if self.lines[0].flushed:
            self.last_id, self.fresh = END, True
        self.lines, self.ids_read, self.scores, self.generated = self.lines[1:], 0, (), None

    def codec_state(self) -> CodecState:
        """Return the stream's next codec state."""
        idle = self._idle._replace(last_id=self.last_id, fresh=self.fresh)
        progress = self.lines, self.ids_read, self.scores, self.generated, self.prefix
        return CodecState(self.decoding, self.finals_only, idle, *progress)


_CHECKPOINT = TypeAdapter(IdleState)


class Generator(WritesText[CodecState]):
    """Scores text or samples continuations, a few tokens of each stream in each engine step."""

    def __init__(self, loader: Loader) -> None:
        self._max_tokens = GenerateRecipe.model_validate(loader.recipe).max_tokens
        self._codec = codec.load(loader.files)
        self._runner = StepRunner(loader.graph("step", one_step=True), ["y"])
        self._head, self.state_size = loader.graph("head", one_step=True), self._runner.state_size
        # Whether each token would continue the word before it.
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
        return to_json(codec_state.idle).encode()

    def parse_codec_state(self, data: bytes, fresh: CodecState) -> CodecState:
        idle = _CHECKPOINT.validate_json(data)
        if idle.last_id >= len(self._joins) or idle.start + len(idle.held) > idle.position:
            raise ValueError("the unfinished line does not fit the model")
        return fresh._replace(idle=idle)

    def advance(
        self,
        arena: Arena,
        rows: list[int],
        codec_states: list[CodecState],
        inputs: list[list[Chunk]],
    ) -> StepOutput[CodecState]:
        streams = [
            _Stream(row, self._add_lines(codec_state, chunks) if chunks else codec_state)
            for row, codec_state, chunks in zip(rows, codec_states, inputs, strict=True)
        ]
        state = None
        if busy := [stream for stream in streams if stream.lines]:
            state = arena.gather([START_ROW if stream.fresh else stream.row for stream in busy])
            state = self._decode(busy, self._prefill(busy, state))
        finals = Columns.of(Passage, [stream.passages for stream in streams])
        after = [stream.codec_state() for stream in streams]
        is_decoding = [bool(stream.lines) for stream in streams]
        return StepOutput(finals, after, [stream.row for stream in busy], state, is_decoding)

    def _add_lines(self, codec_state: CodecState, chunks: list[Chunk]) -> CodecState:
        """Consume `chunks`, and queue the lines that they complete."""
        position, held, start, answered, forced, last_id, fresh = codec_state.idle
        scoring, encode = codec_state.decoding.score_only, self._codec.encode
        queue = list(codec_state.lines)
        for chunk in chunks:
            at = position - len(held)
            if chunk is not FLUSH:
                new = chunk_text(chunk)
                complete, held = lines.cut(held + new)
                for text in complete:
                    queue.append(Line(text, encode(text), at, at := at + len(text), forced, False))
                    forced = not text.endswith("\n")
                position += len(new)
                continue
            if scoring and position > start:
                ids = encode(held + "\n") if held else []
                queue.append(Line(held, ids, at, position, forced, flushed=True))
            elif not scoring and (position > start or not answered):
                # A token includes the space before it, so a last space is left for the model.
                ids = encode(held.removesuffix(" "))
                queue.append(Line(held, ids, start, position, forced=False, flushed=True))
            held, start, answered, forced = "", position, True, False
        idle = IdleState(position, held, start, answered, forced, last_id, fresh)
        return codec_state._replace(idle=idle, lines=tuple(queue))

    def _prefill(self, busy: list[_Stream], state: State) -> State:
        """Run the network over the next few tokens of each stream's first line, scoring them if it
        asks for that. Takes and returns the recurrent state, with a row for each stream."""
        indices, parts, room = [], [], _PREFILL_PER_STEP
        for index, stream in enumerate(busy):
            limit = stream.ids_read + min(room, _PREFILL_PER_STREAM)
            if ids := stream.lines[0].ids[stream.ids_read : limit]:
                indices.append(index)
                parts.append(ids)
                room -= len(ids)
        if indices:
            readers, lengths = [busy[index] for index in indices], list(map(len, parts))
            x = [i for s, ids in zip(readers, parts, strict=True) for i in (s.last_id, *ids[:-1])]
            (y,), after = self._runner.run(np.array(x), lengths, state[indices])
            state = _with_rows(state, indices, after)
            scored = np.repeat([stream.decoding.score_only for stream in readers], lengths)
            scores = iter(self._scores(y[scored], np.fromiter(chain(*parts), np.int64)[scored]))
            for stream, ids in zip(readers, parts, strict=True):
                stream.last_id, stream.fresh = ids[-1], False
                stream.ids_read += len(ids)
                if stream.decoding.score_only:
                    stream.scores += tuple(islice(scores, len(ids)))
        for stream in busy:
            if stream.generated is None and stream.ids_read == len(stream.lines[0].ids):
                self._end_line(stream)
        return state

    def _end_line(self, stream: _Stream) -> None:
        """Deliver a finished line's scores, or start generating if the line ends a prompt."""
        text, ids, start, end, forced, flushed = stream.lines[0]
        if stream.decoding.score_only and ids:
            names, spans = self._codec.names, self._codec.spans(text, ids)
            tokens = tuple(
                Token(text[a:b], start + a, start + b, names[i], score, Boundary.NONE)
                for (a, b), i, score in zip(spans, ids, stream.scores, strict=True)
            )
            boundary, total = Boundary.FORCED if forced else Boundary.SENTENCE, sum(stream.scores)
            stream.passages.append(Passage(text, start, end, boundary, True, total, tokens=tokens))
        if flushed and not stream.decoding.score_only:
            line_starts = self._codec.adds_spaces and stream.last_id == END
            stream.generated = GeneratedText(drops_space=line_starts or text.endswith(" "))
            if (prefix := stream.prefix) and prefix.sentences_before:
                stream.prefix = Prefix(prefix.sentences_before - 1, prefix.text)
            elif prefix:
                stream.generated, stream.prefix = (
                    stream.generated._replace(forced=prefix.text),
                    None,
                )
        else:
            stream.next_line()

    def _decode(self, busy: list[_Stream], state: State) -> State:
        """Sample and deliver the next few tokens of each stream that is generating."""
        generating = active = [index for index, stream in enumerate(busy) if stream.generated]
        token_bytes, spaces = self._codec.token_bytes, self._codec.adds_spaces
        for _ in range(_DECODE_PER_STEP):
            if not active:
                break
            streams, all_active = [busy[index] for index in active], len(active) == len(busy)
            x, ones = np.array([stream.last_id for stream in streams]), [1] * len(streams)
            (y,), after = self._runner.run(x, ones, state if all_active else state[active])
            state = after if all_active else _with_rows(state, active, after)
            samples, still_active = self._sample(streams, y), []
            for index, stream, (token, score) in zip(active, streams, samples, strict=True):
                assert stream.generated
                text = stream.generated.extended(
                    token_bytes[token], score, stream.decoding.stop, spaces
                )
                stream.generated, stream.last_id, stream.fresh = text, token, False
                if not text.stopped and text.tokens < stream.decoding.max_tokens:
                    still_active.append(index)
            active = still_active
        unfinished = set(active)
        for index in generating:
            _deliver(busy[index], index not in unfinished)
        return state

    def _sample(self, streams: list[_Stream], y: Array) -> list[tuple[int, float]]:
        """Return each stream's next token and its log-probability, from the network's outputs."""
        settings = [stream.decoding for stream in streams]
        texts = [stream.generated for stream in streams if stream.generated]
        draws = sampling.uniform([one.seed for one in settings], [text.tokens for text in texts])
        chosen: list[tuple[int, float]] = []
        for part in self._head_batches(len(y)):
            scores = self._log_probabilities(y[part])
            for row, text in enumerate(texts[part]):
                if text.drops_space and not text.tokens:  # the prompt's last word is complete
                    scores[row] = np.where(self._joins, -np.inf, np.maximum(scores[row], -80))
            ids = sampling.choose(scores, settings[part], draws[part])
            for row, text in enumerate(texts[part]):
                if text.forced:
                    ids[row] = self._forced_choice(text, ids[row])
            chosen += zip(ids.tolist(), scores[np.arange(len(ids)), ids].tolist(), strict=True)
        return chosen

    def _forced_choice(self, text: GeneratedText, sampled: int) -> int:
        """Return a token that agrees with what a resumed stream's client has already received.

        On a replica of the same precision, that is always `sampled`.
        """
        spaces = self._codec.adds_spaces
        if text.fits_forced(self._codec.token_bytes[sampled], spaces):
            return sampled
        if (token := text.forced_token(self._ids_by_bytes, spaces)) is None:
            raise diverged()
        return token

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self._codec.token_bytes)}

    def _scores(self, y: Array, ids: Array) -> list[float]:
        """Return the log-probability of each of `ids`, given the network's output before it."""
        found: list[float] = []
        for part in self._head_batches(len(y)):
            scores = self._log_probabilities(y[part])
            found += scores[np.arange(len(scores)), ids[part]].tolist()
        return found

    def _head_batches(self, count: int) -> list[slice]:
        """Split `count` rows into batches for the head."""
        return [slice(at, at + self._head_rows) for at in range(0, count, self._head_rows)]

    def _log_probabilities(self, y: Array) -> Array:
        """Run the head, and return the next token's log-probabilities, [rows, vocabulary]."""
        scores: Array = self._head.run(["scores"], {"y": y})[0]
        if not np.isfinite(scores[:, 0]).all():  # one bad logit spoils its whole row
            raise FloatingPointError("the language model's scores are not finite")
        return scores


def _with_rows(state: State, indices: list[int], new: State) -> State:
    """Return a copy of `state` with new rows at `indices`.

    It only concatenates and indexes, so that the rows may be on a device.
    """
    order = np.arange(len(state))
    order[indices] = np.arange(len(state), len(state) + len(indices))
    return concatenate([state, new])[order]


def _deliver(stream: _Stream, done: bool) -> None:
    """Output a stream's unsent text: all of it if `done`, else what no stop string can claim."""
    text, line, stops = stream.generated, stream.lines[0], stream.decoding.stop
    assert text
    boundary = Boundary.NONE if text.sent else Boundary.SENTENCE
    if done and text.forced:
        raise diverged()
    if done:
        cut_short = bool(stops) and not text.stopped
        last = Passage(text.unsent, line.start, line.end, boundary, True, text.score, cut_short)
        stream.passages.append(last)
        stream.next_line()
    elif not stream.finals_only and (count := text.sendable_length(stops)):
        stream.passages.append(Passage(text.unsent[:count], line.start, line.end, boundary))
        stream.generated = text._replace(unsent=text.unsent[count:], sent=True)
