"""Greedy and beam search over a transducer's or a CTC model's tokens, and the decoder's cache."""

import math
from collections import defaultdict
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from recurra.engine.search.synchronous import BeamOptions, Hypothesis, beam_search, greedy_search
from recurra.engine.search.transducer import Ctc, DecoderCache, Transducer

LABELS = 3
TABLE = np.random.default_rng(0).normal(size=(LABELS + 1, LABELS, LABELS)).astype(np.float32)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def table_decoder(calls):
    def run(_, feed):
        calls.append(feed["context"].tolist())
        return [TABLE[tuple(feed["context"].T)]]

    return SimpleNamespace(run=run)


def make_scorer(kind, unknown=None):
    joiner = SimpleNamespace(run=lambda _, feed: [log_softmax(feed["encoded"] + feed["decoded"])])
    return (
        Ctc(0, unknown) if kind == "ctc" else Transducer(table_decoder([]), joiner, 2, 0, unknown)
    )


def encoded(steps, streams):
    values = np.random.default_rng(1).normal(size=(steps, streams, LABELS))
    return log_softmax(values).astype(np.float32)


def by_enumeration(kind, x):
    """Sum the probability of every alignment, by its tokens."""
    found = defaultdict(float)
    for labels in product(range(LABELS), repeat=len(x)):
        tokens, log_prob = (), 0.0
        for step, label in enumerate(labels):
            context = (-1, 0, *tokens)[-2:]
            log_prob += (x[step] if kind == "ctc" else log_softmax(x[step] + TABLE[context]))[label]
            if label and not (kind == "ctc" and step and labels[step - 1] == label):
                tokens += (label,)
        found[tokens] += math.exp(log_prob)
    return found


@pytest.mark.parametrize("kind", ["transducer", "ctc"])
def test_a_wide_beam_sums_every_alignment(kind):
    scorer, x = make_scorer(kind), encoded(3, 4)
    beams = beam_search(scorer, x.copy(), [0] * 4, [(Hypothesis(scorer.start),)] * 4, [BeamOptions(16)] * 4)  # fmt: skip
    for stream, beam in enumerate(beams):
        found = defaultdict(float)
        for one in beam:
            found[one.tokens] += math.exp(one.log_prob)
        wanted = by_enumeration(kind, x[:, stream])
        assert [found[tokens] for tokens in wanted] == pytest.approx([*wanted.values()], abs=2e-4)


@pytest.mark.parametrize("kind", ["transducer", "ctc"])
@pytest.mark.parametrize("unknown", [None, 2])
def test_greedy_search_is_a_beam_of_one(kind, unknown):
    scorer, x = make_scorer(kind, unknown), encoded(30, 5)
    steps, start = list(range(5)), Hypothesis(scorer.start)
    paths = greedy_search(scorer, x[:11], steps, [start] * 5)
    paths = greedy_search(scorer, x[11:], [step + 11 for step in steps], paths)
    assert [(path,) for path in paths] == beam_search(scorer, x, steps, [(start,)] * 5, [BeamOptions(1)] * 5)  # fmt: skip
    assert {token for path in paths for token in path.tokens} == {1, 2} - {unknown}


def test_the_decoder_runs_once_for_a_context_and_its_cache_is_bounded():
    calls = []
    cache = DecoderCache(table_decoder(calls), (-1, 0), max_bytes=3 * TABLE[0, 0].nbytes)
    a, b, c, d = (0, 1), (1, 2), (2, 1), (1, 1)
    for contexts, run in [
        ([a, b, a], [[a, b]]),
        ([b, a], []),
        ([c, a], [[c]]),
        ([d, a], [[d, a]]),  # it was full
        ([a, b, c, d], [[a, b, c, d]]),  # more than it holds
        ([a], [[a]]),
    ]:
        calls.clear()
        assert np.array_equal(cache.outputs(contexts), [TABLE[one] for one in contexts])
        assert [list(map(tuple, call)) for call in calls] == run


def test_scores_that_are_not_numbers_fail_the_search():
    scorer, x = make_scorer("ctc"), np.full((1, 1, LABELS), np.nan, np.float32)
    with pytest.raises(FloatingPointError):
        greedy_search(scorer, x, [0], [Hypothesis(scorer.start)])
    with pytest.raises(FloatingPointError):
        beam_search(scorer, x, [0], [(Hypothesis(scorer.start),)], [BeamOptions(2)])
