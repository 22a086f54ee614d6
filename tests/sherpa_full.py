"""Imported recognisers against sherpa-onnx at full size, and on real words: `make test-sherpa`."""

import re
from operator import eq

import pytest

from benchmarks import report
from benchmarks.data.varied_speech import pcm
from benchmarks.peers import sherpa
from fixtures.environment import ROOT
from fixtures.sherpa_an4 import read_clips
from fixtures.sherpa_checks import (
    FORMAT,
    GREEDY,
    check_a_kill_changes_nothing,
    check_equal_to_sherpa,
)
from fixtures.sherpa_models import TINY_MODELS
from recurra.catalog.local import Local
from recurra.client import Audio, Decoding
from recurra.metrics.wer import transcript_scores

SPEECH = ROOT / "build/speech"
AN4_MODEL = "lstm-an4"
pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("name", [*TINY_MODELS, "zipformer2-22m"])
def test_128_streams_equal_those_of_sherpa_onnx(name, sherpa_folder, sherpa_store):
    check_equal_to_sherpa(sherpa_folder(name), sherpa_store(name), name, count=128, seconds=3)


async def test_a_killed_server_changes_nothing_for_the_22m_zipformer2(sherpa_store):
    name = "zipformer2-22m"
    await check_a_kill_changes_nothing(sherpa_store(name), [name], count=4, seconds=10)


def test_both_systems_transcribe_an4_alike(sherpa_folder, sherpa_store):
    waves, texts = read_clips(SPEECH / "an4-test.csv")
    clips = [Audio(pcm(wave), FORMAT) for wave in waves]
    store, folder = sherpa_store(AN4_MODEL), sherpa_folder(AN4_MODEL)
    in_float, served = (Local(store, device="cpu", int8=int8) for int8 in (False, True))
    # Names and places, spelled out, as a directory would hold them.
    phrases = sorted({text for text in texts if re.fullmatch(r"\w( \w){3,}", text)})

    def theirs(int8=False, **options):
        model = sherpa.recogniser(folder, int8, **options)
        return [one.text.strip() for one in sherpa.transcribe(model, waves, tail_s=0.66)]

    def ours(local, decoding):
        return [one.text for one in local.predict_many(AN4_MODEL, clips, decoding=decoding)]

    transcripts = {
        "sherpa-onnx, greedy": (reference := theirs()),
        "sherpa-onnx, beam of 4": theirs(decoding_method="modified_beam_search"),
        "sherpa-onnx, int8 files": theirs(int8=True),
        "Recurra, greedy": ours(in_float, GREEDY),
        "Recurra, beam of 4": ours(in_float, Decoding(beam=4)),
        "Recurra, boosted": ours(in_float, Decoding(beam=4, phrases=phrases)),
        "Recurra, int8": ours(served, GREEDY),
    }
    rows = {
        side: {
            "wer": transcript_scores(got, texts)["wer"],
            "as sherpa-onnx's greedy": sum(map(eq, got, reference)),
            "phrases right": sum(a == b and b in phrases for a, b in zip(got, texts, strict=True)),
        }
        for side, got in transcripts.items()
    }
    print(report.table(f"AN4: {len(texts)} clips, {len(phrases)} phrases", rows))
    greedy, beam, boosted, int8 = (row for side, row in rows.items() if side.startswith("Recurra"))
    assert transcripts["Recurra, greedy"] == reference
    assert greedy["wer"] < 50
    assert beam["wer"] <= greedy["wer"]
    assert boosted["phrases right"] > beam["phrases right"]
    assert served.model(AN4_MODEL).precision.startswith("int8")
    assert int8["wer"] <= greedy["wer"] + 1
