"""A labelled sentence, and the alignment of its words with its raw text."""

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
    """A sentence as it was read from a file, with one column of labels."""

    words: list[str]
    labels: list[str]
    numbers: list[int]  # the line of each word
    comments: list[str]
    # Each multiword token's form and its number of words, by the index of its first.
    tokens: Mapping[int, tuple[str, int]] = MappingProxyType({})


class Starts(IntEnum):
    """The largest unit of text that begins with a sentence."""

    NOTHING = 0  # it is a later part of a long sentence
    SENTENCE = 1
    PARAGRAPH = 2


class RawText(NamedTuple):
    """A sentence as it was written, before tokenisation."""

    text: str
    # Each word's span. The words of a contraction, such as French "du", share its span.
    spans: list[tuple[int, int]]
    starts: Starts

    def part(self, words: slice) -> "RawText":
        """Return the text and spans of a slice of the words."""
        spans = self.spans[words]
        first, starts = spans[0][0], Starts.NOTHING if words.start else self.starts
        shifted = [(start - first, end - first) for start, end in spans]
        return RawText(self.text[first : spans[-1][1]], shifted, starts)

    def __repr__(self) -> str:
        """Return the stored form, whose digest names a training run's checkpoint."""
        opens = f"<Opens.{self.starts.name}: {self.starts.value}>"
        return f"Raw(text={self.text!r}, spans={self.spans}, opens={opens})"


class Sentence(NamedTuple):
    """A tagger's training example."""

    words: list[str]
    labels: list[str]
    auxiliary_labels: tuple[list[str], ...] = ()  # of `helper_columns`: learned, never served
    raw: RawText | None = None

    def part(self, words: slice) -> "Sentence":
        """Return a slice of the words as a sentence."""
        auxiliary = tuple(labels[words] for labels in self.auxiliary_labels)
        raw = self.raw and self.raw.part(words)
        return Sentence(self.words[words], self.labels[words], auxiliary, raw)

    def __repr__(self) -> str:
        """Return the stored form, whose digest names a training run's checkpoint."""
        words, labels, helpers, raw = self
        return f"Sentence({words=}, {labels=}, {helpers=}, {raw=})"


def find_raw(rows: Rows) -> RawText | None:
    """Align the words with the `# text` comment. Returns None unless it holds exactly those
    words."""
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
    starts = Starts.PARAGRAPH if any(map(_PARAGRAPH.match, rows.comments)) else Starts.SENTENCE
    return RawText(text, spans, starts)


def is_spaced(raws: Sequence[RawText]) -> bool:
    """Return whether a corpus has spaces between most of its words."""
    gaps = [a[1] < b[0] for raw in raws for a, b in pairwise(raw.spans)]
    return 2 * sum(gaps) >= len(gaps)
