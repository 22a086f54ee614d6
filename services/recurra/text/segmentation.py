"""The rule-based tokeniser and sentence splitter, for raw text that arrives in arbitrary chunks.

The rules follow Unicode's (UAX #29), with addresses and abbreviations kept whole and English
clitics split off as treebanks do. A line break ends a sentence, and so does a stop before a space.

Chunking cannot change the result, because no token's pattern looks behind its start, past a
*barrier* (white space or an ideograph), or further than `WINDOW`. So a token is final once a
barrier, or that much text, follows its start.
"""

from itertools import chain

import regex

from recurra.text.spacing import IDEOGRAPHS
from recurra.text.word_cache import WordCache

WINDOW = 512  # the most characters that a pattern reads, and so that a stream holds back

LINE_BREAKS = "\n\r\v\f\x85\u2028\u2029"
SPACES = r"\s\u200b\ufeff"
_LETTER = rf"[\w--[{IDEOGRAPHS}]]"
_CLITIC = rf"['’](?i:s|m|d|ll|re|ve)(?!{_LETTER})"
_NOT = rf"(?i:n['’]t)(?!{_LETTER})"
_CLOSERS = r"[\p{Pe}\p{Pf}\"']{0,4}"
_TITLES = (
    "Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Gov|Sen|Rep|Rev|Capt|Sgt|Lt|Inc|Ltd|Corp|Co|vs|cf|approx"
)

_PATTERNS = [
    # Most text is plain words between single spaces. One match takes a whole run of them.
    r"(?P<plain>(?:(?![Cc][Aa][Nn][Nn][Oo][Tt] )[A-Za-z]{1,64}+ )++)",
    ",",
    f"(?P<line>[{LINE_BREAKS}])",
    rf"(?P<stop>[.!?…؟।]{{1,16}}+){_CLOSERS}(?=[{SPACES}]|\Z)",
    rf"(?P<stop>[。！？]{{1,16}}){_CLOSERS}",
    r"(?:https?://|www\.)[!#-;=?-~]{0,480}[A-Za-z0-9/=_#-]",
    r"[A-Za-z0-9][A-Za-z0-9._+-]{0,63}+@[A-Za-z0-9.-]{0,63}[A-Za-z0-9]",
    rf"(?:(?:[A-Za-z]\.){{2,8}}|(?:{_TITLES}|[A-HJ-Z])\.)(?!{_LETTER}|\.)",
    r"\d{1,32}+(?:[.,:/]\d{1,32}+){1,8}",
    rf"{_CLITIC}|{_NOT}|(?i:can(?=not(?!{_LETTER})))|[A-Za-z]{{1,8}}?(?={_NOT})",
    rf"[@#]?{_LETTER}{{1,64}}+(?:(?:(?!{_CLITIC})['’&]|\.(?=[a-z])){_LETTER}{{1,64}}+){{0,4}}",
    rf"[:;]-?[()DP](?!{_LETTER})|[.!?]{{2,16}}|-{{2,64}}|\*{{2,64}}|={{2,64}}",
    r"\p{Regional_Indicator}{2}",
    # Anything else is one grapheme.
    rf"[^{SPACES}](?:\u200d\p{{Extended_Pictographic}}|[\p{{M}}\p{{GCB=Extend}}\u200d]){{0,32}}",
]
_TOKEN = regex.compile(f"(?! )(?:{'|'.join(_PATTERNS)})", regex.VERSION1)
_LAST_BARRIER = regex.compile(rf"(?r)(?P<space>[{SPACES}])|[{IDEOGRAPHS}]")


def words_of(text: str) -> list[str]:
    """Tokenise a complete text.

    With no offsets or sentence ends to find, the tokens of each run between spaces can be cached.
    """
    return list(chain.from_iterable(map(_words_between_spaces, text.split())))


def complete_words(text: str) -> tuple[list[str], str]:
    """Tokenise a text that may continue. Returns its final words, and the tail to hold back."""
    last = text.rsplit(maxsplit=1)[-1] if text[-1:].strip() else ""
    words = words_of(text[: len(text) - len(last)])
    return words, scan(last, 0, False, words, [], [])


def _tokenise(text: str) -> list[str]:
    words: list[str] = []
    scan(text, 0, True, words, [], [])
    return words


_words_between_spaces = WordCache(_tokenise).__getitem__


def scan(
    text: str, offset: int, ended: bool, words: list[str], starts: list[int], ends: list[int]
) -> str:
    """Tokenise `text`, appending its final words to `words` and their offsets to `starts`.

    Returns the tail to hold back, which later text could still change. At each sentence end,
    `len(words)` is appended to `ends`. `offset` is the position of `text` in its stream, and
    `ended` says that nothing follows it.
    """
    final_before = len(text)
    if not ended:
        barrier = _LAST_BARRIER.search(text, max(0, final_before - WINDOW))
        if barrier is None:
            final_before -= WINDOW
        else:
            final_before = barrier.end() if barrier.lastgroup else barrier.start()
        if final_before <= 0:
            return text
    for match in _TOKEN.finditer(text):
        start = match.start()
        if start >= final_before:
            return text[start:]
        kind = match.lastgroup
        if kind is None:
            words.append(match.group())
            starts.append(offset + start)
            continue
        if kind == "plain":
            for word in match.group().split():
                words.append(word)
                starts.append(offset + start)
                start += len(word) + 1
            continue
        if kind == "stop":
            words.append(match.group(kind))
            starts.append(offset + start)
            for closer in range(match.end(kind), match.end()):
                words.append(text[closer])
                starts.append(offset + closer)
        ends.append(len(words))
    return ""
