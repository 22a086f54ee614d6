"""The starter models in `models/` give sensible results, carry their credit and stay small."""

import re

import numpy as np
import pytest

from fixtures.audio import audio_file
from fixtures.environment import ROOT
from recurra.catalog.local import Local
from recurra.kinds.audio import Audio

STARTERS = ROOT / "models"


@pytest.mark.parametrize("name", ["en-pos", "en-pos-live"])
def test_the_starters_tag_english_and_carry_their_credit(name):
    local = Local(STARTERS)
    tokens = local.predict(name, "She didn't book the book. The glorbs flimbered quietly.").tokens
    assert " ".join(token.label for token in tokens) == (
        "PRON AUX PART VERB DET NOUN PUNCT DET NOUN VERB ADV PUNCT"
    )
    info = local.model(name)
    assert ("UD English EWT" in info.credit, info.license) == (True, "CC-BY-SA-4.0")


def test_the_starter_translates_and_carries_its_credit():
    local = Local(STARTERS)
    assert (
        local.predict("en-zh", "I like dogs. Where is the station?").text
        == "我喜欢狗。车站在哪里？"
    )
    source = "If it rains tomorrow, I will stay at home and read."
    stretches = [update.text for update in local.stream("en-zh", [source]) if update.text]
    assert len(stretches) > 1
    assert "".join(stretches) == local.predict("en-zh", source).text
    assert "Tatoeba" in local.model("en-zh").credit


def test_the_starter_recognises_an_unseen_speaker_and_carries_its_credit():
    local, noise = Local(STARTERS), np.random.default_rng(0).normal(0, 1e-3, 480_000)
    result = local.predict("en-speech", Audio.read(ROOT / "examples/spoken.flac"))
    assert [one.text for one in result.utterances] == [
        "enter four one two nine eight seven",
        "repeat",
        "twenty six fifty three",
        "stop",
    ]
    for quiet in (noise, noise * 0):
        assert local.predict("en-speech", Audio(audio_file(quiet))).text == ""
    assert re.search("AN4.*Free Spoken Digit", local.model("en-speech").credit)


def test_the_starters_are_small():
    assert sum(path.stat().st_size for path in STARTERS.glob("en-speech/*/*")) < 4_000_000
    assert sum(path.stat().st_size for path in STARTERS.glob("en-zh/*/*")) < 12_000_000
    assert sum(path.stat().st_size for path in STARTERS.glob("en-pos*/*/*")) < 6_000_000
