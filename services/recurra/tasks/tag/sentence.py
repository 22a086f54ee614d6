"""A labelled sentence, and where its words lie in its raw text."""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import pairwise
from types import MappingProxyType
from typing import NamedTuple

_TEXT = re.compile(r"#\s*text\s*=(.*)", re.IGNORECASE)
_PARAGRAPH = re.compile(r"#\s*new(par|doc)|-DOCSTART-")
_SPACES = re.compile(r"\s*")


class Rows(NamedTuple):
    """A sentence as a file has it."""

    words: list[str]
    labels: list[str]
    numbers: list[int]  # the line of each word
    comments: list[str]
    # Each multiword token's form and its number of words, by the index of its first.
    tokens: Mapping[int, tuple[str, int]] = MappingProxyType({})


class Opens(IntEnum):
    NOTHING = 0  # it is a later part of a long sentence
    SENTENCE = 1
    PARAGRAPH = 2


class Raw(NamedTuple):
    text: str
    # Of each word. The words of a token that they do not spell, as French "du", share its span.
    spans: list[tuple[int, int]]
    opens: Opens

    def part(self, words: slice) -> "Raw":
        spans = self.spans[words]
        first, opens = spans[0][0], Opens.NOTHING if words.start else self.opens
        shifted = [(start - first, end - first) for start, end in spans]
        return Raw(self.text[first : spans[-1][1]], shifted, opens)


class Sentence(NamedTuple):
    words: list[str]
    labels: list[str]
    helpers: tuple[list[str], ...] = ()  # more labels, which are learned but never served
    raw: Raw | None = None

    def part(self, words: slice) -> "Sentence":
        helpers, raw = (
            tuple(more[words] for more in self.helpers),
            self.raw and self.raw.part(words),
        )
        return Sentence(self.words[words], self.labels[words], helpers, raw)


def find_raw(rows: Rows) -> Raw | None:
    """None unless a `# text` comment holds the words, in order and nothing else."""
    text = next((m[1].strip() for m in map(_TEXT.fullmatch, rows.comments) if m), "")
    spans: list[tuple[int, int]] = []
    at = 0
    while text and len(spans) < len(rows.words):
        form, count = rows.tokens.get(len(spans), (rows.words[len(spans)], 1))
        words = rows.words[len(spans) : len(spans) + count]
        if not form or not text.startswith(form, at):
            return None
        if "".join(words) == form:
            for word in words:
                spans.append((at, at := at + len(word)))
        else:
            spans += [(at, at := at + len(form))] * len(words)
        at = _SPACES.match(text, at).end()  # type: ignore[union-attr]
    if not text or at < len(text):
        return None
    opens = Opens.PARAGRAPH if any(map(_PARAGRAPH.match, rows.comments)) else Opens.SENTENCE
    return Raw(text, spans, opens)


def is_spaced(raws: Sequence[Raw]) -> bool:
    """Whether the language puts spaces between most words."""
    gaps = [a[1] < b[0] for raw in raws for a, b in pairwise(raw.spans)]
    return 2 * sum(gaps) >= len(gaps)
