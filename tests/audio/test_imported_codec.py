"""Kaldi's features, and turning an imported recogniser's tokens into words."""

import re

import numpy as np
import pytest

from benchmarks.data.varied_speech import varied_speech
from benchmarks.peers import sherpa
from recurra.audio import fbank
from recurra.audio.framing import Framing
from recurra.audio.tokens import Tokens
from recurra.audio.utterances import text_of
from recurra.kinds.audio import AudioFormat
from recurra.text.spacing import words_of


def test_features_are_those_of_kaldi_from_the_first_frame():
    wave = np.concatenate([varied_speech(1, 1)[0] + 0.05, np.zeros(3200)]).astype(np.float32)
    frames = Framing(AudioFormat(16_000, "float32"), fbank.HOP).frames([wave.tobytes()], [30], [0])
    fbank.mirror_start(frames)
    (got,) = fbank.fbank_graph(80).run(["features"], {"frames": frames[fbank.UNUSED_FRAMES :]})
    assert got == pytest.approx(sherpa.features(wave)[: len(got)], abs=2e-3)


def byte_level_symbols():
    """The 256 characters of byte-level BPE, in the order of their bytes."""
    others = (chr(c) for c in range(256, 423) if c not in (306, 307, 319, 320, 329, 383))
    return [chr(byte) if 32 <= byte < 127 else next(others) for byte in range(256)]


def fallback(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


@pytest.mark.parametrize(
    "symbols, text, spans",
    [
        (["▁HE", "LL", "O", "▁", "A", "'S"], "HELLO A'S", [(0, 2), (4, 5)]),
        (["LO", "▁Wo", "rld", ","], "LO World,", [(0, 0), (1, 3)]),
        (["▁", "你", "好", "，", "世界", "▁OK", "吗"], "你好，世界 OK 吗", [(1, 1), (2, 3), (4, 4), (4, 4), (5, 5), (6, 6)]),
        (["▁caf", *fallback("é"), *fallback("好")], "café 好", [(0, 2), (3, 5)]),
        (["▁안녕", "하세요", "▁네"], "안녕하세요 네", [(0, 1), (2, 2)]),
        (["▁a", "<0xE5>", "<0xA5>"], "a", [(0, 0)]),
        (["▁"], "", []),
    ],
)  # fmt: skip
def test_tokens_become_words_that_span_their_steps(symbols, text, spans):
    tokens, ids = Tokens(symbols), range(len(symbols))
    words = tokens.words(ids, ids, [1 / (1 + n) for n in ids])
    assert tokens.text(ids) == text_of(words) == text
    assert [word[1:] for word in words] == [(first, last, 1 / (1 + last)) for first, last in spans]


def test_byte_level_bpe_is_recognised_and_an_alphabet_with_accents_is_not():
    tokens = Tokens([*byte_level_symbols(), "▁", "<blk>"])
    assert tokens.text([256, *"你好".encode(), 256, *"né".encode()]) == "你好 né"
    assert Tokens(["▁ż", "ł", "ą", "ę"]).text(range(4)) == "żłąę"


@pytest.mark.parametrize(
    "symbols, phrase",
    [
        (["▁CAN", "'", "T", "▁GO"], "Can't go"),
        (["▁well", "-", "known"], "well-known"),
        (["你", "好", "▁OK"], "你好 ok"),
        ([*fallback("好"), "▁", *fallback("é")], "好 é"),
    ],
)
def test_a_phrase_is_spelled_as_its_tokens_are(symbols, phrase):
    tokens = Tokens(symbols)
    assert re.sub(" +", " ", "".join(tokens.spellings)) == "".join(
        map(tokens.spell, words_of(phrase))
    )
