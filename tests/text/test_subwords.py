"""Subword vocabularies encode any text and decode it in order."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures.text import pairs
from recurra.text.subwords import UNKNOWN, Vocabulary


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary.fit([target for _, target in pairs(50)], 330, normalise=False)


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁")))
def test_any_text_survives_the_vocabulary_and_decodes_in_order(vocabulary, text):
    ids = vocabulary.encode(text)
    assert UNKNOWN not in ids
    assert vocabulary.decode(ids) == " ".join(text.split())
    for count in range(len(ids)):
        assert vocabulary.decode(ids).startswith(vocabulary.decode(ids[:count], complete=False))


def test_a_script_with_more_characters_than_subwords_still_fits():
    lines = ["".join(map(chr, range(start, start + 20))) for start in range(0x4E00, 0x5000, 10)]
    chinese = Vocabulary.fit(lines, 300, normalise=False)
    assert (chinese.uses_spaces, len(chinese.encode(lines[3][::2]))) == (False, 10)
