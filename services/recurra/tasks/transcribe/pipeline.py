"""Serving a recogniser: bytes to frames, frames through the graphs, and units into the search.

A flush ends the utterance and starts the network afresh. So a stream's share of a batch is one
*run* of steps or several, and they go side by side.
"""

import math
from bisect import bisect_left
from functools import lru_cache, partial
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter

from recurra.api.config import StreamConfig
from recurra.audio import codec, ngram
from recurra.audio.ctc_search import Step
from recurra.audio.framing import Framing
from recurra.audio.lexicon import Lexicon
from recurra.audio.resample import taps_to_build
from recurra.engine.pipeline import ALWAYS_ESTIMATE, Pipeline, StepOutput, Takes
from recurra.engine.runners.step import StepRunner
from recurra.engine.runners.whole import WholeRunner
from recurra.kinds.audio import Audio, AudioFormat
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.kinds.utterances import Utterance
from recurra.runtime.arena import START_ROW, Arena, State
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.tasks.transcribe.endpointing import Clock, OpenUtterance, Posteriors, UtteranceDecoder
from recurra.tasks.transcribe.recipe import TranscribeRecipe

# A bidirectional network hears this many steps at a time, with more on each side as context.
_WINDOW_STEPS, _CONTEXT_STEPS = 250, 40
_FRAMES_AT_ONCE = 512  # which keeps the spectra in the CPU's cache
# A step's work is what it costs in 16-bit mono at 8 kHz, however few bytes have brought it.
_STEP_WORK = 20
_TAPS_A_WORK = 32  # of a resampling filter that must be built
_WAITING_BYTES_A_WORK = 256  # they are copied at every engine step, and mixed down at some
_MAX_SAVED_LEAD_BYTES = 16_384


class CodecState(NamedTuple):
    framing: Framing
    listener: UtteranceDecoder
    waiting: bytes = b""  # for a step to fill, after its context; step 0 has no context
    origin: int = 0  # the frames of samples that came before the last flush
    steps: int = 0  # framed since then
    held: bytes = b""  # the features that a bidirectional network is still to hear
    utterance: OpenUtterance | None = None
    guess: tuple[Utterance, ...] = ()


class _Saved(NamedTuple):
    """A checkpoint's form of the codec state."""

    waiting: bytes
    origin: Annotated[int, Field(ge=0, lt=2**62)]
    steps: Step
    held: bytes
    utterance: OpenUtterance | None
    has_lead: bool = True  # whether at step 0 `waiting` starts with the silence before the stream


_HELD, _UTTERANCE, _GUESS = map(CodecState._fields.index, ("held", "utterance", "guess"))
_JSON = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", allow_inf_nan=False)
_SAVED, _FIELDS = TypeAdapter(_Saved, config=_JSON), TypeAdapter(tuple[Any, ...], config=_JSON)


class _Run(NamedTuple):
    stream: int  # its place in the batch
    span: bytes
    steps: int
    first: int  # the number of its first step since the last flush
    clock: Clock
    flushed: bool


class _Heard(NamedTuple):
    """What the network made of some runs."""

    probabilities: Array  # [sum(counts), units]
    firsts: list[int]  # the number of each run's first step here
    counts: list[int]
    rows: list[int] = []  # noqa: RUF012
    state: State | None = None


class _Recogniser(Pipeline):
    takes, sample = Takes.AUDIO, Audio(bytes(16_000), AudioFormat(16_000))
    gives_partials = partials_are_cheap = True
    estimate_above = ALWAYS_ESTIMATE

    def __init__(self, loader: Loader, recipe: TranscribeRecipe) -> None:
        self._codec = by = codec.SpeechCodec.from_bytes(loader.files[codec.FILE])
        self._features = loader.graph("features", one_step=True)
        self._width = codec.STEP_HOPS * (recipe.mels + 1)
        self._lookahead = recipe.lookahead
        self._flush_work = (2 + recipe.lookahead) * _STEP_WORK
        self._framing = lru_cache(64)(partial(Framing, model_hop=by.hop))
        grams = ngram.NgramModel(loader.files[ngram.FILE], recipe.language_weight)
        self._listener = lru_cache(16)(
            partial(
                UtteranceDecoder,
                recipe=recipe,
                codec=by,
                trained=Lexicon(by.words, by),
                language=grams,
            )
        )

    def begin(self, config: StreamConfig) -> CodecState:
        assert config.audio is not None
        framing, listener = self._framing(config.audio), self._listener(config.decoding)
        return CodecState(framing, listener)

    def estimate_work(
        self, codec_state: CodecState, chunks: list[Chunk], cost: int
    ) -> tuple[int, int]:
        """Audio counts by its bytes or by its steps, whichever is more, and a flush by the steps
        of silence that follow it."""
        framing, work = codec_state.framing, cost
        if framing.step_cost < _STEP_WORK:
            work = cost * _STEP_WORK // framing.step_cost
        for chunk in chunks:
            if chunk is FLUSH:
                work += self._flush_work
        taps = taps_to_build(framing.hop, self._codec.hop)
        return work, len(codec_state.waiting) // _WAITING_BYTES_A_WORK + taps // _TAPS_A_WORK

    def dump_codec_state(self, codec_state: CodecState) -> bytes:
        """A short lead is written out, since every release can read that form."""
        framing, others = (
            codec_state.framing,
            (codec_state.origin, codec_state.steps, codec_state.held, codec_state.utterance),
        )
        if codec_state.steps:
            return _FIELDS.dump_json((codec_state.waiting, *others))
        if framing.lead_bytes <= _MAX_SAVED_LEAD_BYTES:
            return _FIELDS.dump_json((framing.lead() + codec_state.waiting, *others))
        return _FIELDS.dump_json(_Saved(codec_state.waiting, *others, has_lead=False))

    def parse_codec_state(self, data: bytes, fresh: CodecState) -> CodecState:
        framing, listener = fresh.framing, fresh.listener
        waiting, origin, steps, held, utterance, has_lead = _SAVED.validate_json(data)
        size = len(waiting) + (0 if steps or has_lead else framing.lead_bytes)
        if not (
            framing.lead_bytes <= size < framing.context_bytes + framing.step_bytes
            and len(held) == self._held_steps(steps) * self._width * 4
            and (utterance is None or listener.could_hold(utterance))
        ):
            raise ValueError("the waiting audio does not fit the stream")
        if has_lead and not steps:
            waiting = waiting[framing.lead_bytes :]
        guess = self._guess(listener, utterance)
        return CodecState(framing, listener, waiting, origin, steps, held, utterance, guess)

    def advance(
        self, arena: Arena, rows: list[int], codec_states: list[Any], inputs: list[list[Chunk]]
    ) -> StepOutput:
        by_framing: dict[Framing, list[_Run]] = {}
        after = [
            self._read(stream, codec_state, chunks, by_framing.setdefault(codec_state[0], []))
            for stream, (codec_state, chunks) in enumerate(zip(codec_states, inputs, strict=True))
        ]
        finals: list[list[Utterance]] = [[] for _ in rows]
        runs = [run for group in by_framing.values() for run in group]
        if not runs:
            return StepOutput(Columns.of(Utterance, finals), _carries(after))
        heard = self._hear(arena, rows, after, runs, self._featured(by_framing))
        self._search(runs, heard, after, finals)
        return StepOutput(Columns.of(Utterance, finals), _carries(after), heard.rows, heard.state)

    def partial_results(self, codec_states: list[Any]) -> Columns:
        return Columns.of(Utterance, [codec_state[-1] for codec_state in codec_states])

    def _hear(
        self, arena: Arena, rows: list[int], after: list[list[Any]], runs: list[_Run], x: Array
    ) -> _Heard:
        raise NotImplementedError

    def _held_steps(self, steps: int) -> int:
        return 0

    def _read(
        self, stream: int, codec_state: CodecState, chunks: list[Chunk], runs: list[_Run]
    ) -> list[Any]:
        """Add the stream's runs, and return the parts of its next carry."""
        framing, listener, data, origin, first, held, utterance, guess = codec_state
        step_bytes, pieces = framing.step_bytes, [data]
        for chunk in chunks:
            if isinstance(chunk, bytes):
                pieces.append(chunk)
                continue
            data, size, rate = b"".join(pieces), framing.form.frame_bytes, framing.form.rate
            whole = len(data) - len(data) % size  # a part sample waits for the rest of itself
            new = whole - framing.lead_bytes if first else whole
            if new or first:
                steps = math.ceil(new / step_bytes) + 1 + self._lookahead
                end = origin + (first * step_bytes + new) // size
                clock = Clock(origin / rate, framing.step_s, end / rate)
                runs.append(_Run(stream, data[:whole], steps, first, clock, True))
                origin, first = end, 0
            pieces = [data[whole:]]
        data, lead = b"".join(pieces), 0 if first else framing.lead_bytes
        steps = (lead + len(data) - framing.context_bytes) // step_bytes
        if steps > 0:
            used = steps * step_bytes - lead
            span = data[: framing.context_bytes + used]
            clock = tuple.__new__(Clock, (origin / framing.form.rate, framing.step_s, math.inf))
            runs.append(tuple.__new__(_Run, (stream, span, steps, first, clock, False)))
            data, first = data[used:], first + steps
        return [framing, listener, data, origin, first, held, utterance, guess]

    def _featured(self, by_framing: dict[Framing, list[_Run]]) -> Array:
        """[steps, width], run after run."""
        parts = []
        for framing, runs in by_framing.items():
            if runs:
                frames = framing.frames(
                    [run.span for run in runs],
                    [run.steps for run in runs],
                    [run.first for run in runs],
                )
                for at in range(0, len(frames), _FRAMES_AT_ONCE):
                    feed = {"frames": frames[at : at + _FRAMES_AT_ONCE]}
                    parts += self._features.run(["features"], feed)
        return (np.concatenate(parts) if parts[1:] else parts[0]).reshape(-1, self._width)

    def _search(
        self, runs: list[_Run], heard: _Heard, after: list[list[Any]], finals: list[list[Utterance]]
    ) -> None:
        probabilities = heard.probabilities
        if not math.isfinite(probabilities.sum()):
            raise FloatingPointError("the model's output is not finite")
        likely = np.array([after[run[0]][1].likely for run in runs], np.float32)
        places, units = (probabilities[:, 1:] > likely.repeat(heard.counts)[:, None]).nonzero()
        units += 1
        found = zip(
            places.tolist(),
            probabilities[places, codec.BLANK].tolist(),
            zip(probabilities[places, units].tolist(), map(chr, units.tolist()), strict=True),
            strict=True,
        )
        sounds: list[Posteriors] = [
            (place, blank, [one[2] for one in group])
            for (place, blank), group in groupby(found, itemgetter(0, 1))
        ]
        at, ends = 0, accumulate(heard.counts)
        for run, first, count, end in zip(runs, heard.firsts, heard.counts, ends, strict=True):
            parts, start = after[run.stream], at
            at = bisect_left(sounds, (end,), at)
            if at == start and parts[_UTTERANCE] is None:
                continue
            shift, listener = first - self._lookahead - (end - count), parts[1]
            own = [(s[0] + shift, s[1], s[2]) for s in sounds[start:at] if s[0] + shift >= 0]
            until = None if run.flushed else end + shift
            parts[_UTTERANCE] = listener.listen(
                parts[_UTTERANCE], own, until, run.clock, finals[run.stream]
            )
            if own or parts[_UTTERANCE] is None:
                parts[_GUESS] = self._guess(listener, parts[_UTTERANCE])

    @staticmethod
    def _guess(
        listener: UtteranceDecoder, utterance: OpenUtterance | None
    ) -> tuple[Utterance, ...]:
        text = listener.partial_results(utterance) if utterance else ""
        return (Utterance(text),) if text else ()


class OneWayRecogniser(_Recogniser):
    def __init__(self, loader: Loader, recipe: TranscribeRecipe) -> None:
        super().__init__(loader, recipe)
        self._runner = StepRunner(loader.graph("step", one_step=True), ["probabilities"])
        self.state_size = self._runner.state_size

    def _hear(
        self, arena: Arena, rows: list[int], after: list[list[Any]], runs: list[_Run], x: Array
    ) -> _Heard:
        counts, firsts = [run.steps for run in runs], [run.first for run in runs]
        state = arena.gather([rows[run.stream] if run.first else START_ROW for run in runs])
        (probabilities,), state = self._runner.run(x, counts, state)
        going_on = [at for at, run in enumerate(runs) if not run.flushed]
        kept = state if len(going_on) == len(runs) else state[going_on]
        return _Heard(probabilities, firsts, counts, [rows[runs[at][0]] for at in going_on], kept)


class BidirectionalRecogniser(_Recogniser):
    """Windows lie at fixed steps, so a recording of any length is heard alike in any chunks."""

    def __init__(self, loader: Loader, recipe: TranscribeRecipe) -> None:
        super().__init__(loader, recipe)
        self._runner = WholeRunner(loader.graph("whole", one_step=False), ["probabilities"])

    def estimate_work(
        self, codec_state: CodecState, chunks: list[Chunk], cost: int
    ) -> tuple[int, int]:
        """A flush, or the last byte of a window, makes the network run on all that is held."""
        work, overhead = super().estimate_work(codec_state, chunks, cost)
        at_most = codec_state.steps + 1 + work // _STEP_WORK
        if FLUSH in chunks or _heard_of(at_most) > _heard_of(codec_state.steps):
            overhead += self._held_steps(codec_state.steps) * _STEP_WORK
        return work, overhead

    def _held_steps(self, steps: int) -> int:
        return steps - max(0, _heard_of(steps) - _CONTEXT_STEPS)

    def _hear(
        self, arena: Arena, rows: list[int], after: list[list[Any]], runs: list[_Run], x: Array
    ) -> _Heard:
        windows, kept, firsts, counts, at, length = [], list[int](), [], [], 0, 0
        for run in runs:
            held = after[run.stream][_HELD] + x[at : at + run.steps].tobytes()
            at, end, first = at + run.steps, run.first + run.steps, _heard_of(run.first)
            features = np.frombuffer(held, np.float32).reshape(-1, self._width)
            last, base = end if run.flushed else _heard_of(end), end - len(features)
            for start in range(first, last, _WINDOW_STEPS):
                left = max(0, start - _CONTEXT_STEPS)
                windows.append(
                    features[left - base : start + _WINDOW_STEPS + _CONTEXT_STEPS - base]
                )
                own = length + start - left
                kept += range(own, own + min(_WINDOW_STEPS, last - start))
                length += len(windows[-1])
            firsts.append(first)
            counts.append(last - first)
            needed = 0 if run.flushed else self._held_steps(end) * self._width * 4
            after[run.stream][_HELD] = held[len(held) - needed :]
        if not windows:
            return _Heard(np.zeros((0, self._codec.size), np.float32), firsts, counts)
        (probabilities,) = self._runner.run(np.concatenate(windows), list(map(len, windows)))
        return _Heard(probabilities[kept], firsts, counts)


def _carries(after: list[list[Any]]) -> list[CodecState]:
    return [tuple.__new__(CodecState, parts) for parts in after]


def _heard_of(steps: int) -> int:
    """How many of an unfinished run's steps lie in windows that have all their context."""
    return max(0, steps - _CONTEXT_STEPS) // _WINDOW_STEPS * _WINDOW_STEPS


def load(loader: Loader) -> Pipeline:
    recipe = TranscribeRecipe.model_validate(loader.recipe)
    return (BidirectionalRecogniser if recipe.bidirectional else OneWayRecogniser)(loader, recipe)
