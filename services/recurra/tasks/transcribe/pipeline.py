"""Serving a recogniser, in four stages.

`Framing` cuts each stream's bytes into segments. An `AcousticModel` turns a batch of segments into
posteriors, or a transducer's encoder outputs. A `Search` finds each stream's words and endpoints,
and `audio/utterances.py` builds the results.

A flush ends the utterance and resets the network. So a stream may have several segments in a batch,
and they run side by side.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter

from recurra.api.config import StreamConfig
from recurra.api.decoding import Decoding
from recurra.audio import codec, fbank, imported
from recurra.audio.framing import Framing, Position, Segment
from recurra.audio.resample import taps_to_build
from recurra.audio.utterances import Step
from recurra.engine.pipeline import ALWAYS_ESTIMATE, Pipeline, StepOutput
from recurra.kinds.audio import AUDIO, Audio, AudioFormat
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.columns import Columns
from recurra.kinds.utterances import Utterance
from recurra.runtime.arena import Arena
from recurra.runtime.loader import Loader
from recurra.tasks.transcribe import acoustic
from recurra.tasks.transcribe.decoder import LexiconSearch
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.tasks.transcribe.search import Decoder, Search, Searches
from recurra.tasks.transcribe.token_search import TokenSearch
from recurra.tasks.transcribe.windowed import WindowedModel

_TAPS_A_WORK = 32  # of a resampling filter that must be built
_WAITING_BYTES_A_WORK = 256  # they are copied at every engine step, and mixed down at some
_MAX_SAVED_LEAD_BYTES = 16_384


class CodecState(NamedTuple):
    """A stream's state beside its arena row."""

    framing: Framing
    decoder: Decoder
    position: Position = Position()
    held: bytes = b""  # the features that the acoustic model still needs
    utterance: Any = None  # the state of the search
    partial: tuple[Utterance, ...] = ()  # the partial result of `utterance`, cached


class _Saved(NamedTuple):
    """A checkpoint's form of the codec state. The order of its fields is a stored format."""

    waiting: bytes
    origin: Annotated[int, Field(ge=0, lt=2**62)]
    steps: Step
    held: bytes
    utterance: Any
    has_lead: bool = True  # whether at step 0 `waiting` starts with the silence before the stream


_JSON = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", allow_inf_nan=False)
_SAVED, _FIELDS = TypeAdapter(_Saved, config=_JSON), TypeAdapter(tuple[Any, ...], config=_JSON)


class Recogniser(Pipeline[CodecState]):
    """Transcribes streams of audio with a model that was trained here or imported."""

    input_kind, sample = AUDIO, Audio(bytes(16_000), AudioFormat(16_000))
    gives_partials = partials_are_cheap = True
    estimate_above = ALWAYS_ESTIMATE

    def __init__(self, loader: Loader) -> None:
        recipe = TranscribeRecipe.model_validate(loader.recipe)
        self._model: acoustic.AcousticModel
        self._search: Search[Any]
        if imported.FILE in loader.files:
            settings = imported.ImportedModel.model_validate_json(loader.files[imported.FILE])
            self._model, self._hop = WindowedModel(loader, recipe, settings), fbank.HOP
            self._search = TokenSearch(loader, recipe, settings)
        else:
            units = codec.SpeechCodec.from_bytes(loader.files[codec.FILE])
            kind = acoustic.BidirectionalModel if recipe.bidirectional else acoustic.StreamingModel
            self._model, self._hop = kind(loader, recipe), units.hop
            self._search = LexiconSearch(loader, recipe, units)
        self.state_size = self._model.state_size
        self._flush_work = (2 + self._model.flush_steps) * self._model.step_work
        self._framing = lru_cache(64)(partial(Framing, model_hop=self._hop))
        make_decoder: Callable[[Decoding], Decoder] = self._search.decoder
        self._decoder = lru_cache(16)(make_decoder)

    def begin(self, config: StreamConfig) -> CodecState:
        assert config.audio is not None
        return CodecState(self._framing(config.audio), self._decoder(config.decoding))

    def estimate_work(
        self, codec_state: CodecState, chunks: list[Chunk], cost: int
    ) -> tuple[int, int]:
        """Count audio by its bytes or its steps, whichever is more, and a flush by its padding.

        A flush, or the last byte of a window, also makes the network run on all held features.
        """
        framing, position = codec_state.framing, codec_state.position
        model, work = self._model, cost
        if framing.step_cost < model.step_work:
            work = cost * model.step_work // framing.step_cost
        for chunk in chunks:
            if chunk is FLUSH:
                work += self._flush_work
        overhead = len(position.waiting) // _WAITING_BYTES_A_WORK
        overhead += taps_to_build(framing.hop, self._hop) // _TAPS_A_WORK
        if codec_state.held:
            new_steps, flushed = work // model.step_work, FLUSH in chunks
            overhead += model.backlog_steps(position.steps, new_steps, flushed) * model.step_work
        return work, overhead

    def dump_codec_state(self, codec_state: CodecState) -> bytes:
        """Write the state as JSON. A short lead is included, since every release reads that."""
        framing, (waiting, origin, steps) = codec_state.framing, codec_state.position
        others = origin, steps, codec_state.held, codec_state.utterance
        if steps:
            return _FIELDS.dump_json((waiting, *others))
        if framing.lead_bytes <= _MAX_SAVED_LEAD_BYTES:
            return _FIELDS.dump_json((framing.lead() + waiting, *others))
        return _FIELDS.dump_json(_Saved(waiting, *others, has_lead=False))

    def parse_codec_state(self, data: bytes, fresh: CodecState) -> CodecState:
        framing, decoder = fresh.framing, fresh.decoder
        waiting, origin, steps, held, utterance, has_lead = _SAVED.validate_json(data)
        size = len(waiting) + (0 if steps or has_lead else framing.lead_bytes)
        if not (
            framing.lead_bytes <= size < framing.context_bytes + framing.step_bytes
            and len(held) == self._model.held_steps(steps) * self._model.step_bytes
            and np.isfinite(np.frombuffer(held, np.float32)).all()
        ):
            raise ValueError("the waiting audio does not fit the stream")
        if utterance is not None:
            utterance = self._search.parse(utterance, decoder, self._model.ready_steps(steps))
        if has_lead and not steps:
            waiting = waiting[framing.lead_bytes :]
        position, interim = Position(waiting, origin, steps), decoder.partial_results(utterance)
        return CodecState(framing, decoder, position, held, utterance, interim)

    def advance(
        self, arena: Arena, rows: list[int], states: list[CodecState], inputs: list[list[Chunk]], /
    ) -> StepOutput:
        by_framing: dict[Framing, list[Segment]] = defaultdict(list)
        framings, decoders, positions, held, utterances, partials = map(
            list, zip(*states, strict=True)
        )
        for stream, (framing, chunks) in enumerate(zip(framings, inputs, strict=True)):
            at, into = positions[stream], by_framing[framing]
            positions[stream] = framing.cut(stream, at, chunks, self._model.flush_steps, into)
        finals: list[list[Utterance]] = [[] for _ in rows]
        output = None
        if segments := [segment for group in by_framing.values() for segment in group]:
            output = self._model.run(arena, rows, held, segments, self._model.features(by_framing))
            self._search.decode(output, segments, Searches(decoders, utterances, partials, finals))
        after = list(map(CodecState, framings, decoders, positions, held, utterances, partials))
        commit = (output.rows, output.state) if output else ((), None)
        return StepOutput(Columns.of(Utterance, finals), after, *commit)

    def partial_results(self, codec_states: list[CodecState]) -> Columns:
        return Columns.of(Utterance, [codec_state.partial for codec_state in codec_states])
