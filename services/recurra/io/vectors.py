"""Reading word vectors: word2vec's text and binary formats, GloVe's, and fastText's `.vec`."""

import io
import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

from recurra.core.errors import BadInput
from recurra.io.downloads import file_name
from recurra.io.files import open_bytes, read_lines

_HEADER = re.compile(r"\s*(\d{1,12})\s+(\d{1,9})\s*")
_BINARY = re.compile(r"\.bin(\.\w+)?$", re.IGNORECASE)
_FASTTEXT_MAGIC = struct.pack("<i", 793712314)
_LONGEST_WORD_BYTES = 1024

Values = Callable[[], list[float]]  # parsed only for the words that are wanted


def width_of(source: str) -> int:
    """Return the number of dimensions of a file's vectors."""
    for _, values in read_vectors(source):
        return len(values())
    raise BadInput(f"{source} has no word vectors")


def read_vectors(source: str) -> Iterator[tuple[str, Values]]:
    """Yield each word, with a function that parses its vector. A `.bin` file is binary."""
    return _binary(source) if _BINARY.search(file_name(source)) else _text(source)


def _text(source: str) -> Iterator[tuple[str, Values]]:
    lines = ((n, line.replace("\t", " ").strip(" ")) for n, line in read_lines(source))
    lines = (line for line in lines if line[1])
    if (first := next(lines, None)) is None:
        return
    header = _HEADER.fullmatch(first[1])
    width = int(header[2]) if header else len(_cells(first[1])) - 1
    for number, line in lines if header else chain([first], lines):
        word, _, rest = line.partition(" ")
        if not width or "  " in line or line.count(" ") != width:
            word, rest = _split_irregular(f"{source}:{number}", _cells(line), width)
        yield word, partial(_numbers, f"{source}:{number}", rest)


def _cells(line: str) -> list[str]:
    return list(filter(None, line.split(" ")))


def _split_irregular(where: str, cells: list[str], width: int) -> tuple[str, str]:
    """Split a line with extra spaces into its word and numbers. Some GloVe words have spaces."""
    found = 0
    with suppress(ValueError):
        for cell in cells[:0:-1]:
            float(cell)
            found += 1
    if not width or found != width:
        raise BadInput(f"{where}: expected a word and {width or 'its'} numbers, found {found}")
    return " ".join(cells[:-width]), " ".join(cells[-width:])


def _numbers(where: str, text: str) -> list[float]:
    try:
        return _finite(where, list(map(float, text.split(" "))))
    except ValueError as error:
        raise BadInput(f"{where}: expected a word and its numbers: {error!s:.80}") from None


def _finite(where: str, values: list[float]) -> list[float]:
    """Return the vector, unless it is NaN, infinite or too large to square in float32."""
    if not math.hypot(*values) < 1e18:
        raise BadInput(f"{where}: the vector is not finite")
    return values


def _binary(source: str) -> Iterator[tuple[str, Values]]:
    with open_bytes(source) as raw:
        file = io.BufferedReader(raw)  # type: ignore[type-var]
        first = file.readline(32)
        if first.startswith(_FASTTEXT_MAGIC):
            raise BadInput(f"{source} is a whole fastText model; give its .vec file")
        if not (header := _HEADER.fullmatch(first.decode("latin-1"))):
            raise BadInput(f"{source} lacks word2vec's first line: the count and the width")
        layout = struct.Struct(f"<{int(header[2])}f")
        for number in range(1, int(header[1]) + 1):
            word = bytearray()
            while (byte := file.read(1)) not in b" " and len(word) < _LONGEST_WORD_BYTES:
                word += byte
            where = f"{source}: vector {number}"
            if byte != b" " or len(data := file.read(layout.size)) < layout.size:
                raise BadInput(f"{where} is cut short, or is not {header[2]} wide")
            # word2vec cuts long words at any byte.
            yield word.decode(errors="replace").strip(), partial(_unpacked, where, layout, data)


def _unpacked(where: str, layout: struct.Struct, data: bytes) -> list[float]:
    return _finite(where, list(layout.unpack(data)))
