"""Splitting text into words and sentences by rule, however it is cut into chunks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recurra.text.segmentation import WINDOW, scan


def segment(pieces):
    words, starts, ends, held, position = [], [], [], "", 0
    for piece in pieces:
        held = scan(held + piece, position - len(held), False, words, starts, ends)
        position += len(piece)
        assert len(held) <= WINDOW
    assert scan(held, position - len(held), True, words, starts, ends) == ""
    return words, starts, ends


@pytest.mark.parametrize(
    "text, expected",
    [
        ("Hello, world. Bye", "Hello , world . | Bye"),
        ("I can't, won't and cannot", "I ca n't , wo n't and can not"),
        ("It’s O'Brien's", "It ’s O'Brien 's"),
        ("Dr. J. Lee paid $1,200.50 at 9:30 a.m. today", "Dr. J. Lee paid $ 1,200.50 at 9:30 a.m. today"),
        ('He said "Go!" Then left.', 'He said " Go ! " | Then left . |'),
        ("See https://example.org/a?b=1, or me@example.org.", "See https://example.org/a?b=1 , or me@example.org . |"),
        ("well-known -- yes :)", "well - known -- yes :)"),
        ("one\ntwo", "one | two"),
        ("你好。再见", "你 好 。 | 再 见"),
        ("cafe\u0301 नमस्ते 👩\u200d👩\u200d👧🇫🇷👍🏽", "cafe\u0301 नमस्ते 👩\u200d👩\u200d👧 🇫🇷 👍🏽"),
        ("\ufeffno\u00a0break", "no break"),
    ],
)  # fmt: skip
def test_rules(text, expected):
    words, _, ends = segment([text])
    for end in reversed(ends):
        words.insert(end, "|")
    assert " ".join(words) == expected


def test_a_word_is_released_as_soon_as_a_space_follows():
    words, ends = [], []
    assert scan("Go home. Th", 0, False, words, [], ends) == "Th"
    assert (words, ends) == (["Go", "home", "."], [3])


TRICKY = st.sampled_from(
    [
        *"aAnt's.,!?\"')(-:@/ \n\r\t1好。」\u0301\u200d\ufeff👩🇫",
        "n't",
        "Mr",
        "http://",
        "www.",
        "cannot",
        "x" * 70,
        "y." * 150,
        "-" * 300,
    ]
)


@settings(max_examples=600)
@given(st.lists(TRICKY | st.text(max_size=3), max_size=30), st.integers(1, 9))
def test_chunking_changes_nothing_and_no_text_is_lost(parts, size):
    text = "".join(parts)
    words, starts, _ = whole = segment([text])
    assert segment(parts) == whole
    assert segment([text[at : at + size] for at in range(0, len(text), size)]) == whole
    assert all(text.startswith(word, start) for word, start in zip(words, starts, strict=True))
    blank = str.maketrans("", "", "\u200b\ufeff")
    assert "".join("".join(words).split()) == "".join(text.translate(blank).split())
