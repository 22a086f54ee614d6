"""Time-synchronous search over a recogniser's tokens, greedy or with a beam, for many streams.

At each step, the hypotheses of all streams are scored as the rows of one batch. Beams are immutable
values that the caller keeps.
"""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from recurra.audio.utterances import Step
from recurra.engine.search.transducer import Context, Scorer
from recurra.runtime.session import Array

_BEAM_RANGE = math.log(1e-4)  # how far behind the best a hypothesis may fall
_LABELS_IF_BOOSTED = 8  # the fewest that are tried at one step, since a boost may lift any
_MERGED_PER_KEPT = 3  # extensions that are looked at, for each place in the beam

# The bounds are checked when a checkpoint is read.
_Score = Annotated[float, Field(ge=-1e12, le=1e6)]


class Boost(NamedTuple):
    """What phrase boosting adds to a hypothesis's log probability."""

    match: str  # the start of a phrase that it ends with
    earned: _Score = 0.0  # for its complete phrases
    provisional: _Score = 0.0  # for `match`; withdrawn unless the phrase is completed


class Hypothesis(NamedTuple):
    """Tokens with their likeliest alignment. Checkpoints store the fields in this order."""

    context: Context
    log_prob: _Score = 0.0  # summed over the alignments that the search has merged
    tokens: tuple[int, ...] = ()
    steps: tuple[Step, ...] = ()  # at which each token was emitted
    probabilities: tuple[Annotated[float, Field(ge=0, le=1)], ...] = ()  # of each token there
    boost: Boost = Boost(" ")  # an utterance starts a word, whatever its first token


Beam = tuple[Hypothesis, ...]  # best first


class BeamOptions(NamedTuple):
    """One stream's settings for `beam_search`."""

    width: int
    boosted: Callable[[Boost, int], Boost] | None = None  # gives the boost after one more token


def greedy_search(
    scorer: Scorer, encoded: Array, first_steps: Sequence[int], paths: Sequence[Hypothesis]
) -> list[Hypothesis]:
    """Extend each stream's path by the likeliest label at each step of `encoded`.

    `encoded` is [steps, streams, width], and `first_steps` numbers each stream's first step.
    """
    contexts = [path.context for path in paths]
    totals, rows = np.array([path.log_prob for path in paths]), np.arange(len(paths))
    emitted: dict[int, list[tuple[int, int, float]]] = {}
    previous = None
    for offset, frame in enumerate(encoded):
        log_probs = scorer.log_probs(frame, contexts)
        labels = log_probs.argmax(1)
        best = log_probs[rows, labels]
        totals += best
        for row in scorer.changes(labels, previous).tolist():
            contexts[row], emits = scorer.follow(contexts[row], label := labels.item(row))
            if emits:
                token = label, first_steps[row] + offset, _probability(best.item(row))
                emitted.setdefault(row, []).append(token)
        previous = labels
    _check_finite(totals)
    after = []
    for row, (path, total) in enumerate(zip(paths, totals.tolist(), strict=True)):
        _, _, tokens, steps, probabilities, boost = path
        for label, step, probability in emitted.get(row, ()):
            tokens, steps = (*tokens, label), (*steps, step)
            probabilities = (*probabilities, probability)
        after.append(Hypothesis(contexts[row], total, tokens, steps, probabilities, boost))
    return after


def beam_search(
    scorer: Scorer,
    encoded: Array,
    first_steps: Sequence[int],
    beams: Sequence[Beam],
    options: Sequence[BeamOptions],
) -> list[Beam]:
    """Extend each stream's beam over the steps of `encoded`, given as for `greedy_search`."""
    beams = list(beams)
    tried = [max(one.width, _LABELS_IF_BOOSTED) if one.boosted else one.width for one in options]
    for offset, frame in enumerate(encoded):
        sizes = list(map(len, beams))
        contexts = [one.context for beam in beams for one in beam]
        log_probs = scorer.log_probs(frame.repeat(sizes, 0), contexts)
        choices = iter(_likeliest(log_probs, max(tried)))
        for at, beam in enumerate(beams):
            own = [next(choices)[: tried[at]] for _ in beam]
            beams[at] = _advance(scorer, beam, own, first_steps[at] + offset, options[at])
    return beams


_Choices = list[tuple[int, float]]  # labels with their log probabilities, best first


def _likeliest(log_probs: Array, count: int) -> list[_Choices]:
    """List up to `count` labels for each row, within range of its best. Overwrites `log_probs`."""
    rows, floor = np.arange(len(log_probs)), None
    choices: list[_Choices] = [[] for _ in rows]
    for _ in range(count):
        labels = log_probs.argmax(1)  # a few passes of this cost less than one partial sort
        best = log_probs[rows, labels]
        if floor is None:
            _check_finite(best)
            floor = best + _BEAM_RANGE
        if not len(likely := (best >= floor).nonzero()[0]):
            break
        found = zip(labels[likely].tolist(), best[likely].tolist(), strict=True)
        for row, choice in zip(likely.tolist(), found, strict=True):
            choices[row].append(choice)
        log_probs[rows, labels] = -np.inf
    return choices


def _advance(
    scorer: Scorer, beam: Beam, choices: list[_Choices], step: int, options: BeamOptions
) -> Beam:
    """Extend one beam by a step: keep the best extensions, and merge those that are the same."""
    width, boosted = options
    extensions = []
    for parent, own in zip(beam, choices, strict=True):
        for label, log_prob in own:
            boost = parent.boost
            if boosted and scorer.follow(parent.context, label)[1]:
                boost = boosted(boost, label)
            score = parent.log_prob + log_prob + boost.earned
            extensions.append((score + boost.provisional, score, parent, label, log_prob, boost))
    # The best without a provisional boost always stays, since the others may lose theirs.
    safest = max(extensions, key=itemgetter(1))
    extensions.sort(key=itemgetter(0), reverse=True)
    ranked = [safest, *(one for one in extensions if one is not safest)]
    cutoff = safest[1] + _BEAM_RANGE
    kept: dict[tuple[Context, tuple[int, ...]], Hypothesis] = {}
    for score, _, parent, label, log_prob, boost in ranked[: _MERGED_PER_KEPT * width]:
        if score < cutoff:
            break
        context, emits = scorer.follow(parent.context, label)
        tokens = (*parent.tokens, label) if emits else parent.tokens
        total = parent.log_prob + log_prob
        if same := kept.get((context, tokens)):
            merged = max(total, same.log_prob) + math.log1p(math.exp(-abs(total - same.log_prob)))
            kept[context, tokens] = same._replace(log_prob=merged)
        elif len(kept) < width:
            steps, probabilities = parent.steps, parent.probabilities
            if emits:
                steps, probabilities = (*steps, step), (*probabilities, _probability(log_prob))
            kept[context, tokens] = Hypothesis(context, total, tokens, steps, probabilities, boost)
    return tuple(sorted(kept.values(), key=lambda one: -one.log_prob - one.boost.earned))


def _probability(log_prob: float) -> float:
    return math.exp(min(log_prob, 0.0))


def _check_finite(scores: Array) -> None:
    if not math.isfinite(scores.sum()):
        raise FloatingPointError("the model's output is not finite")
