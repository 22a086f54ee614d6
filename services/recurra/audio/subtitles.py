"""Utterances as SRT or WebVTT."""

import html
import textwrap
from collections.abc import Iterable, Iterator

from recurra.kinds.utterances import Utterance, Word
from recurra.text.spacing import joined

_LINE_CHARS, _CUE_CHARS, _CUE_S = 42, 70, 6.0


def srt(utterances: Iterable[Utterance]) -> str:
    """Return the text of a SubRip file."""
    cues = enumerate(_cues(utterances, ","), 1)
    return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in cues)


def vtt(utterances: Iterable[Utterance]) -> str:
    """Return the text of a WebVTT file."""
    cues = (f"{times}\n{html.escape(text, False)}\n\n" for times, text in _cues(utterances, "."))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(utterances: Iterable[Utterance], decimal: str) -> Iterator[tuple[str, str]]:
    """Yield each subtitle's times and wrapped text. `decimal` goes before the milliseconds."""
    for utterance in utterances:
        for words in _short_enough(utterance.words):
            start, end = words[0].start_s, max(words[-1].end_s, words[0].start_s + 0.001)
            text = textwrap.fill(joined(word.text for word in words), _LINE_CHARS)
            yield f"{_clock(start, decimal)} --> {_clock(end, decimal)}", text


def _short_enough(words: Iterable[Word]) -> Iterator[list[Word]]:
    """Group words into subtitles that are short enough to read."""
    cue: list[Word] = []
    for word in words:
        chars = sum(len(one.text) + 1 for one in cue) + len(word.text)
        if cue and (chars > _CUE_CHARS or word.end_s - cue[0].start_s > _CUE_S):
            yield cue
            cue = []
        cue.append(word)
    yield cue


def _clock(seconds: float, decimal: str) -> str:
    whole, ms = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal}{ms:03}"
