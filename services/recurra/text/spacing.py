"""Transcripts as a recogniser learns and scores them: lower-case words with no punctuation."""

import html
import re
import unicodedata
from collections.abc import Iterable

# In these scripts, which put no space between words, each character counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_WORD = re.compile(f"[{_UNSPACED}]|[^ '{_UNSPACED}]+(?:'[^ '{_UNSPACED}]+)*")
_NEEDLESS_SPACE = re.compile(f"(?<=[{_UNSPACED}]) (?=[{_UNSPACED}])")
_MARKUP = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]")  # such as <s> and [noise]


def words_of(text: str) -> list[str]:
    text = (
        unicodedata.normalize("NFKC", html.unescape(_MARKUP.sub(" ", text)))
        .lower()
        .replace("’", "'")
    )
    kept = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return _WORD.findall("".join(kept))


def joined(words: Iterable[str]) -> str:
    text = " ".join(words)
    return text if text.isascii() else _NEEDLESS_SPACE.sub("", text)
