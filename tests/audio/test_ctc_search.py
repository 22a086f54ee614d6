"""The recogniser's search, on probabilities that are small enough to check by enumeration."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recurra.api.decoding import Decoding
from recurra.audio import ctc_search, ngram
from recurra.audio.codec import SpeechCodec
from recurra.audio.lexicon import Lexicon, Phrases
from recurra.audio.utterances import Clock
from recurra.core.errors import BadInput
from recurra.tasks.transcribe.decoder import UtteranceDecoder
from recurra.tasks.transcribe.recipe import TranscribeRecipe

CODEC = SpeechCodec.fit(["a", "b", "c", "six", "sixty", "to", "too"], 8000)
NO_LANGUAGE = ngram.NgramModel(ngram.count([["a"]]), 0)
CLOCK = Clock(0, 0.04, math.inf)


def spelled(text):
    return "".join(map(CODEC.spell, text.split()))


def sure(text, start=0, every=2):
    return [(start + every * n, 0.0, [(1.0, unit)]) for n, unit in enumerate(spelled(text))]


def heard(sounds, grams=NO_LANGUAGE, **decoding):
    decoder = UtteranceDecoder(
        Decoding(**decoding), TranscribeRecipe(), CODEC, Lexicon(CODEC.words, CODEC), grams
    )
    finals = []
    assert decoder.decode(None, sounds, None, CLOCK, finals) is None
    return finals


@given(st.integers(0, 10**6))
def test_a_wide_beam_sums_every_path(seed):
    units, rows = ["", *spelled("a b")], np.random.default_rng(seed).dirichlet([1] * 3, 5)
    wanted = {}
    for path in itertools.product(range(3), repeat=len(rows)):
        text = tuple(" ab"[unit] for unit, _ in itertools.groupby(path) if unit)
        wanted[text] = wanted.get(text, 0) + rows[range(len(rows)), path].prod()
    searcher = ctc_search.PrefixBeamSearch(
        Lexicon("ab", CODEC), NO_LANGUAGE, None, CODEC.word_starts, 1000
    )
    beam, log_scale = ctc_search.START, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ctc_search, "_BEAM_RANGE", -math.inf)
        for step, row in enumerate(rows.tolist()):
            beam, change = searcher.advance(
                beam, step, False, row[0], [*zip(row, units, strict=True)][1:]
            )
            log_scale += change
    endings = searcher.n_best(beam, log_scale)
    assert {tuple(w.text for w in e.words): e.probability for e in endings} == pytest.approx(wanted)
    assert endings[0].probability == pytest.approx(max(wanted.values()))


def test_a_repeated_unit_needs_a_blank_between():
    assert heard(sure("too a a", every=1))[0].text == "to a"
    assert heard(sure("too a a", every=2))[0].text == "too a a"


def test_an_unheard_letter_costs_one_words_confidence_and_not_the_rest():
    (utterance,) = heard([sound for sound in sure("a six b") if sound[0] != 6])
    assert [(w.text, w.confidence) for w in utterance.words] == [("a", 1), ("six", 1e-3), ("b", 1)]


def test_a_pause_ends_an_utterance_and_so_does_the_limit():
    assert [u.text for u in heard(sure("a") + sure("b", 20) + sure("c", 41))] == ["a b", "c"]
    long = heard(sure("a " * 400))
    assert [(len(u.words), u.forced) for u in long] == [(375, True), (25, False)]
    words = [word for utterance in long for word in utterance.words]
    assert all(a.start_s <= a.end_s <= b.start_s for a, b in itertools.pairwise(words))


def test_boosting_changes_the_order_and_not_the_probabilities():
    b, c = spelled("b c")
    sounds = [*sure("a"), (2, 0.0, [(0.9, b), (0.1, c)])]
    assert heard(sounds, alternatives=2)[0].alternatives == (
        ("a b", pytest.approx(0.9)),
        ("a c", pytest.approx(0.1)),
    )
    (boosted,) = heard(sounds, phrases=["A, C."])
    assert (boosted.text, boosted.confidence) == ("a c", pytest.approx(0.1))
    assert heard(sounds, phrases=["a c"], boost=1)[0].text == "a b"
    assert heard(sounds, phrases=["a c c"], boost=9)[0].text == "a b"  # it was never finished
    assert heard(sounds, vocabulary=["a", "c"])[0].text == "a c"


def test_the_ngram_model_decides_a_close_call_and_no_clear_one():
    file = ngram.count([["a", "c"]] * 6, ngram.count([["b", "b"]] * 6))
    grams, (b, c) = ngram.NgramModel(file, 1), spelled("b c")
    for context in [(".", "."), (".", "a"), ("a", "c"), ("c", "to")]:
        assert sum(
            math.exp(grams.score(*context, word) - grams._word_bonus) for word in "abc."
        ) == pytest.approx(1)
    for chance, text in (0.7, "a c"), (0.9999, "a b"):
        assert heard([*sure("a"), (2, 0.0, [(chance, b), (1 - chance, c)])], grams)[0].text == text


def test_a_phrase_brings_its_words_if_they_can_be_spelled():
    assert heard(sure("toy"), phrases=["toy"])[0].text == "toy"
    assert heard(sure("toy"))[0].text == "to"
    with pytest.raises(BadInput, match="cannot spell '42'"):
        heard([], phrases=["a 42"])


@pytest.mark.parametrize(
    "text, earned",
    [
        ("six", 1),
        ("sixty", 0),
        ("a b", 2),
        ("a a b c", 3),
        ("a b a b", 4),
        ("a six", 1),
        ("c b", 0),
    ],
)
def test_only_whole_phrases_earn_and_no_word_earns_twice(text, earned):
    phrases, match, total = (
        Phrases([["six"], ["a", "b"], ["a", "b", "c"], ["b", "a"]], 1, CODEC),
        "",
        0,
    )
    for unit in [*spelled(text), ""]:
        match, gain, lent = phrases.follow(match, unit)
        total += gain
    assert (total, lent) == (earned, 0)
