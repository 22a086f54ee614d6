"""Reading a user's files. Any of them may be compressed or a URL, and `-` is standard input."""

import codecs
import io
import os
import posixpath
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from recurra.core.errors import BadInput, TooLarge
from recurra.io.archives import DAMAGE, extract, unpacked
from recurra.io.downloads import Download, file_name, without_query, without_secrets

UTF_8 = "utf-8"
Line = tuple[int, str]  # a line's number, from 1, and its text

_confined_to: Path | None = None


class InMemory(str):
    """A source that is already in memory, and is never unpacked. The string names it in errors."""

    data: bytes

    def __new__(cls, name: str, data: bytes) -> "InMemory":
        source = super().__new__(cls, name)
        source.data = data
        return source


def confine(root: Path) -> None:
    """Make `root` the working folder, and let this process read no user file outside it."""
    global _confined_to
    _confined_to = root.resolve()
    os.chdir(root)


def within(root: Path, source: str) -> Path:
    """Resolve `source` under `root`, following links. Raise `BadInput` if it leads outside."""
    plain = "\0" not in source and "://" not in source and "::" not in source
    if not (plain and (path := Path(os.path.realpath(root / source))).is_relative_to(root)):
        raise BadInput(f"a job reads only its upload or the data folder, not {source[:200]!r}")
    return path


def is_confined() -> bool:
    """Return whether `confine` has been called in this process."""
    return _confined_to is not None


def confined(source: str) -> str:
    """Return the path to open for `source`, or raise `BadInput` if confinement forbids it."""
    return source if _confined_to is None else str(within(_confined_to, source))


def locate(path: str, manifest: str, *folders: str) -> str:
    """Find a file that a manifest names.

    It is sought beside the manifest, then in each of `folders` there, then in the working folder.
    """
    if path in ("", "-"):
        raise BadInput("the row names no file")
    if "://" in path:
        return path
    beside, slashed = posixpath.dirname(without_query(manifest)), path.replace("\\", "/")
    candidates = [*(posixpath.join(beside, folder, slashed) for folder in ("", *folders)), path]
    return (
        candidates[0]
        if "://" in manifest
        else next(filter(os.path.exists, candidates), candidates[0])
    )


@contextmanager
def open_bytes(source: str) -> Iterator[BinaryIO]:
    """Open `source`. A failure to open or read it is raised as `BadInput`."""
    if isinstance(source, InMemory):
        yield io.BytesIO(source.data)
        return
    located = confined(source)
    if located == "-":
        # Unbuffered, so a read returns what has arrived, and a waiting reader holds no lock.
        with io.FileIO(sys.stdin.fileno(), closefd=False) as stdin:
            yield stdin
        return
    with _reading(source), _open_raw(located) as raw, unpacked(raw, file_name(located)) as file:
        yield file


def unpack_into(source: str, folder: Path, max_files: int, max_bytes: int) -> None:
    """Unpack the archive at `source` into an empty folder, or raise `BadInput`."""
    with _reading(source), _open_raw(located := confined(source)) as raw:
        extract(raw, file_name(located), folder, max_files, max_bytes)


@contextmanager
def _reading(source: str) -> Iterator[None]:
    """Raise a failure to open or read `source` as `BadInput`."""
    name = without_secrets(source)
    try:
        yield
    except FileNotFoundError as error:
        raise BadInput(f"cannot read {name}: no such file") from error
    except DAMAGE as error:
        raise BadInput(f"cannot read {name}: {error}") from error


def _open_raw(source: str) -> io.IOBase:
    if "://" in source:
        return Download(source)
    try:
        return Path(os.path.expanduser(source)).open("rb")  # noqa: PTH111
    except ValueError as error:  # the name holds a NUL
        raise OSError(error) from error


def read_bytes(source: str, limit: int) -> bytes:
    """Read all of `source`, or raise `TooLarge` once it passes `limit` bytes."""
    data = io.BytesIO()
    with open_bytes(source) as file:
        while piece := file.read(1 << 20):
            if data.tell() + len(piece) > limit:
                raise TooLarge(f"{without_secrets(source)} is over the limit of {limit:,} bytes")
            data.write(piece)
    return data.getvalue()


def read_lines(source: str, encoding: str | None = None) -> Iterator[Line]:
    """Yield each line with its number, and without its line ending.

    `encoding` is None where the user cannot choose one, and the file must then be UTF-8.
    """
    with open_bytes(source) as file:
        text, number = io.TextIOWrapper(file, _codec_name(encoding), "surrogateescape"), 1
        try:
            for line in text:
                line.encode()
                yield number, line.removesuffix("\n")
                number += 1
        except UnicodeError:
            raise _decoding_error(f"{without_secrets(source)}:{number}", encoding) from None


def read_as_it_comes(source: str, encoding: str = UTF_8) -> Iterator[str]:
    """Yield the text of a file or pipe in whatever pieces it arrives, without waiting for lines."""
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(_codec_name(encoding))(), True
    )
    with open_bytes(source) as file:
        try:
            while data := file.read(16_384):
                yield decoder.decode(data)
            yield decoder.decode(b"", final=True)
        except UnicodeError:
            raise _decoding_error(without_secrets(source), encoding) from None


def _codec_name(encoding: str | None) -> str:
    """Validate an encoding, and return the codec to read it with. UTF-8 may have a BOM."""
    try:
        "".encode(encoding := encoding or UTF_8)
    except (LookupError, ValueError):
        raise BadInput(f"unknown encoding {encoding!r:.40}; try latin-1 or utf-16") from None
    return "utf-8-sig" if codecs.lookup(encoding).name == UTF_8 else encoding


def _decoding_error(place: str, encoding: str | None) -> BadInput:
    if encoding is None:
        return BadInput(f"{place}: not UTF-8; save the file as UTF-8")
    return BadInput(
        f"{place}: not {encoding.upper()}; name the file's encoding with --encoding, such as "
        "latin-1, cp1252, gb18030 or utf-16"
    )
