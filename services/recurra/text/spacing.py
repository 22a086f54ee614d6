"""Scripts that put no spaces between words, and splitting and joining transcripts around them.

This is the only module that says which characters those are. There are three sets, because stored
models and published scores depend on each one exactly as it is.
"""

import html
import re
import unicodedata
from collections.abc import Iterable

# The rule-based tokeniser makes a word of each of these (a `regex` character class). As in UAX #29,
# a run of katakana stays together.
IDEOGRAPHS = r"\p{Ideographic}\p{Hiragana}"
# The common Chinese characters, by which a text is recognised as Chinese.
_HAN = re.compile("[\u4e00-\u9fff]")
# In a transcript, each kana and Chinese character counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_WORD = re.compile(f"[{_UNSPACED}]|[^ '{_UNSPACED}]+(?:'[^ '{_UNSPACED}]+)*")
# A word of text that keeps its case, with any punctuation that follows it.
WRITTEN_WORD = re.compile(rf"[{_UNSPACED}][^\w\s]*|[^\s{_UNSPACED}]+")
_NEEDLESS_SPACE = re.compile(f"(?<=[{_UNSPACED}，。、！？；：]) (?=[{_UNSPACED}])")
_MARKUP = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]")  # such as <s> and [noise]


def is_chinese(text: str) -> bool:
    """Return whether more than a third of `text` is Chinese characters."""
    return len(_HAN.findall(text)) > len(text) / 3


def words_of(text: str) -> list[str]:
    """Split a transcript into lower-case words with no punctuation or markup, which is the form
    that a recogniser is trained and scored on."""
    text = (
        unicodedata.normalize("NFKC", html.unescape(_MARKUP.sub(" ", text)))
        .lower()
        .replace("’", "'")
    )
    kept = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return _WORD.findall("".join(kept))


def joined(words: Iterable[str]) -> str:
    """Join words with spaces, except between two characters of an unspaced script."""
    text = " ".join(words)
    return text if text.isascii() else _NEEDLESS_SPACE.sub("", text)
