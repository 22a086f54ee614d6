"""Decoding an imported recogniser's output into utterances: token search, and endpointing.

Streams are searched side by side, a *block* of steps at a time, and endpoints are sought between
blocks. Blocks lie at fixed steps, so the result does not depend on how the audio was chunked. An
endpoint keeps the encoder's state and the search's context.
"""

import math
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter

from recurra.api.decoding import Decoding
from recurra.audio.codec import STEP_S
from recurra.audio.framing import Segment
from recurra.audio.imported import ImportedModel
from recurra.audio.lexicon import Phrases
from recurra.audio.tokens import Tokens
from recurra.audio.utterances import (
    Clock,
    Transcript,
    WordHypothesis,
    build_utterance,
    is_too_long,
    text_of,
)
from recurra.core.errors import BadInput
from recurra.core.limits import MAX_BEAM
from recurra.engine.search.synchronous import (
    Beam,
    BeamOptions,
    Boost,
    Hypothesis,
    beam_search,
    greedy_search,
)
from recurra.engine.search.transducer import scorer_for
from recurra.kinds.utterances import Utterance
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array
from recurra.tasks.transcribe.acoustic import AcousticOutput
from recurra.tasks.transcribe.decoder import DEFAULT_BOOST
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.tasks.transcribe.search import Search, Searches
from recurra.text.spacing import words_of

_MAX_BLOCK_STEPS = 8
_BEAM_IF_BOOSTED = 4  # the least default, since greedy search cannot keep a phrase in play
_CACHED_MATCHES = 4096
_BEAM: TypeAdapter[Beam] = TypeAdapter(
    Annotated[Beam, Field(min_length=1, max_length=MAX_BEAM)],
    config=ConfigDict(allow_inf_nan=False),
)


class _Candidate(NamedTuple):
    """The hypotheses of a finished beam that spell one text."""

    words: tuple[WordHypothesis, ...]
    log_prob: float
    boost: float
    length: int  # its tokens, with the context that it started from


class TokenDecoder:
    """One set of options, and the results of a beam under them."""

    def __init__(self, decoding: Decoding, usual_width: int, tokens: Tokens) -> None:
        decoding.only("an imported speech model", "beam", "alternatives", "phrases", "boost")
        self._tokens, self._alternatives = tokens, decoding.alternatives
        self._phrases: Phrases | None = None
        if phrases := list(filter(None, map(words_of, decoding.phrases))):
            if decoding.beam == 1:
                raise BadInput("greedy search cannot boost phrases; give a beam of 2 or more")
            self._phrases = Phrases(phrases, decoding.boost or DEFAULT_BOOST, tokens)
            usual_width = max(usual_width, _BEAM_IF_BOOSTED)
        self._follow = lru_cache(_CACHED_MATCHES)(self._follow_token)
        self.options = BeamOptions(decoding.width(usual_width), self._boosted if phrases else None)

    def partial_results(self, current: Beam | None) -> tuple[Utterance, ...]:
        text = self._tokens.text(current[0].tokens) if current else ""
        return (Utterance(text),) if text else ()

    def final_results(self, beam: Beam, clock: Clock, step: int, forced: bool) -> list[Utterance]:
        """End the utterance by `step`, and return its final result unless it has no words.

        Hypotheses are ranked by log probability a token, as in sherpa-onnx, since the total favours
        those that drop words. That and boosting affect the order of the alternatives, but not their
        probabilities.
        """
        found: dict[str, _Candidate] = {}
        for one in beam:
            words = self._tokens.words(one.tokens, one.steps, one.probabilities)
            if same := found.get(text := text_of(words)):
                total = float(np.logaddexp(same.log_prob, one.log_prob))
                found[text] = same._replace(log_prob=total)
                continue
            boost = one.boost.earned
            if self._phrases:
                boost += self._phrases.follow(one.boost.match, "")[1]
            found[text] = _Candidate(words, one.log_prob, boost, len(one.tokens) + len(one.context))
        ranked = sorted(found.values(), key=lambda one: -(one.log_prob + one.boost) / one.length)
        n_best = [Transcript(one.words, math.exp(min(one.log_prob, 0.0))) for one in ranked]
        if not n_best[0].words:
            return []
        return [build_utterance(n_best, clock, step, self._alternatives, forced=forced)]

    def could_match(self, match: str) -> bool:
        """Return whether a hypothesis could hold `match`: nothing, or the start of a phrase."""
        return match in ("", " ") or bool(self._phrases and self._phrases.provisional(match))

    def _boosted(self, boost: Boost, token: int) -> Boost:
        match, earned, provisional = self._follow(boost.match, token)
        return Boost(match, boost.earned + earned, provisional)

    def _follow_token(self, match: str, token: int) -> Boost:
        """Match phrases on a token's characters, so that they are found however they are split."""
        assert self._phrases is not None
        earned = 0.0
        for unit in self._tokens.spellings[token]:
            if not (unit == " " and match.endswith(" ")):
                match, gained, _ = self._phrases.follow(match, unit)
                earned += gained
        # A space alone starts every phrase, and tells nothing.
        return Boost(match, earned, self._phrases.provisional(match) if match.strip() else 0.0)


class TokenSearch(Search[TokenDecoder]):
    """Searches a transducer's or a CTC model's tokens, with no lexicon."""

    def __init__(self, loader: Loader, recipe: TranscribeRecipe, model: ImportedModel) -> None:
        self._scorer = scorer_for(model, lambda name: loader.graph(name, passes=model.passes[name]))
        self._tokens, self._labels = Tokens(model.symbols), range(len(model.symbols))
        self._width, self._pause = recipe.beam, round(recipe.pause_s / STEP_S)
        self._block = math.gcd(model.shift_steps, _MAX_BLOCK_STEPS)
        self._start: Beam = (Hypothesis(self._scorer.start),)

    def decoder(self, decoding: Decoding) -> TokenDecoder:
        return TokenDecoder(decoding, self._width, self._tokens)

    def decode(
        self, output: AcousticOutput, segments: list[Segment], searches: Searches[TokenDecoder]
    ) -> None:
        decoders = [searches.decoders[one.stream] for one in segments]
        beams: list[Beam] = [
            (one.first_step and searches.current[one.stream]) or self._start for one in segments
        ]
        finals: list[list[Utterance]] = [[] for _ in segments]
        starts, block = [0, *accumulate(output.counts)], self._block
        for done in range(0, max(output.counts), block):
            active = [at for at, count in enumerate(output.counts) if count > done]
            greedy = [at for at in active if decoders[at].options.width == 1]
            wide = [at for at in active if decoders[at].options.width > 1]
            for group in filter(None, (greedy, wide)):
                rows = (
                    np.array([starts[at] for at in group]) + np.arange(done, done + block)[:, None]
                )
                steps = [output.first_steps[at] + done for at in group]
                given = [beams[at] for at in group], [decoders[at].options for at in group]
                after = self._search(output.values[rows], steps, *given)
                for at, step, beam in zip(group, steps, after, strict=True):
                    clock = segments[at].clock
                    beams[at] = self._endpoint(beam, step + block, decoders[at], clock, finals[at])
        for at, (segment, beam) in enumerate(zip(segments, beams, strict=True)):
            stream, decoder = segment.stream, decoders[at]
            searches.finals[stream] += finals[at]
            if segment.flushed:
                step = self._end_step(beam, output.first_steps[at] + output.counts[at])
                searches.finals[stream] += decoder.final_results(beam, segment.clock, step, False)
                searches.current[stream], searches.partials[stream] = None, ()
                continue
            before, searches.current[stream] = searches.current[stream], beam
            if not before or before[0].tokens is not beam[0].tokens:
                searches.partials[stream] = decoder.partial_results(beam)

    def parse(self, saved: object, decoder: TokenDecoder, steps: int) -> Beam:
        beam, start = _BEAM.validate_python(saved), self._scorer.start
        for one in beam:
            if not (
                len(beam) <= decoder.options.width
                and decoder.could_match(one.boost.match)
                and len(one.context) == len(start)
                and all(label in self._labels or label in start[:-1] for label in one.context)
                and all(token in self._labels for token in one.tokens)
                and len(one.tokens) == len(one.steps) == len(one.probabilities)
                and all(a < b for a, b in pairwise([*one.steps, steps]))
                and not (one.steps and is_too_long(steps - one.steps[0], 0))
            ):
                raise ValueError("the search could not have reached this hypothesis")
        return beam

    def _search(
        self, encoded: Array, steps: list[int], beams: list[Beam], options: list[BeamOptions]
    ) -> list[Beam]:
        """Search one block for streams that are all greedy, or that all have a beam."""
        if options[0].width > 1:
            return beam_search(self._scorer, encoded, steps, beams, options)
        paths = greedy_search(self._scorer, encoded, steps, [path for (path,) in beams])
        return [(path,) for path in paths]

    def _endpoint(
        self, beam: Beam, step: int, decoder: TokenDecoder, clock: Clock, finals: list[Utterance]
    ) -> Beam:
        """If the utterance ends before `step`, add it to `finals`. Return the next beam."""
        best = beam[0]
        if not best.tokens:
            return self._in_silence(beam, step)
        silent = step - best.steps[-1]
        length = step + self._block - min([one.steps[0] for one in beam if one.steps])
        if silent <= self._pause and not is_too_long(length, silent):
            return beam
        end = self._end_step(beam, step)
        finals += decoder.final_results(beam, clock, end, forced=silent <= self._pause)
        return (Hypothesis(best.context),)

    def _end_step(self, beam: Beam, step: int) -> int:
        return min(step, beam[0].steps[-1] + self._pause) if beam[0].steps else step

    def _in_silence(self, beam: Beam, step: int) -> Beam:
        """Drop a beam's old words, and rescale it so that silence costs the next ones nothing."""
        kept = [one for one in beam if not one.steps or step - one.steps[0] <= self._pause]
        shift = max([one.log_prob for one in kept])
        if len(kept) > 1:
            shift += math.log(sum([math.exp(one.log_prob - shift) for one in kept]))
        return tuple([one._replace(log_prob=one.log_prob - shift) for one in kept])
