"""Unpacking a compressed file or an archive, by the ending of its name."""

import io
import lzma
import math
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

# What opening or reading an unpacked file raises if the file is damaged.
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)

_TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_NAMES_SHOWN = 10


@contextmanager
def unpacked(file: Any, name: str) -> Iterator[Any]:
    """Yield the content of the binary `file`, which is `file` itself if it is not packed."""
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    with ExitStack() as stack:
        compression = infer_compression(name)
        named_tar = name.lower().endswith(_TAR_ENDINGS)
        if named_tar or compression == "zip":
            file = _seekable(file, stack)
        # A job's upload is sent unpacked, and may keep its .tar.
        if named_tar and _is_tar(file):
            tar = stack.enter_context(tarfile.open(fileobj=file))
            content: Any = tar.extractfile(_only_file([one.name for one in tar if one.isfile()]))
        elif compression == "zip":
            content = _zip_content(stack.enter_context(zipfile.ZipFile(file)))
        elif compression:
            # A download gives what has arrived, and a decompressor needs its header whole.
            buffered = io.BufferedReader(file) if isinstance(file, io.RawIOBase) else file
            content = compr[compression](buffered, mode="rb")
        else:
            content = file
        yield stack.enter_context(content)


def is_archive(name: str) -> bool:
    """Return whether a file's name is that of a tar or zip archive."""
    return name.lower().endswith((*_TAR_ENDINGS, ".zip"))


def extract(file: Any, name: str, folder: Path, max_files: int, max_bytes: int) -> None:
    """Write an archive's regular files under `folder`. Links and devices are skipped.

    Raises `OSError` for a path that leads outside the folder, or if the archive passes a limit.
    """
    room = max_bytes
    with ExitStack() as stack:
        for number, (path, size, content) in enumerate(_members(file, name, max_bytes, stack), 1):
            room -= size
            if number > max_files or room < 0:
                raise OSError(f"it unpacks to over {max_files:,} files or {max_bytes:,} bytes")
            if path.is_absolute() or ".." in path.parts or set("\\\0") & set(str(path)):
                raise OSError(f"it has a path outside its own folder: {str(path)!r:.200}")
            if content and not _is_macos_metadata(path):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with content, (folder / path).open("wb") as target:
                    shutil.copyfileobj(content, target)  # which reads no more than `size`


def _members(
    file: Any, name: str, max_bytes: int, stack: ExitStack
) -> Iterator[tuple[PurePosixPath, int, IO[bytes] | None]]:
    """Yield each member's path and size, and its content if it is a regular file."""
    if name.lower().endswith(".zip"):
        archive = stack.enter_context(zipfile.ZipFile(_seekable(file, stack, max_bytes)))
        for one in archive.infolist():
            regular = not (one.is_dir() or stat.S_ISLNK(one.external_attr >> 16))
            content = _zip_member(archive, one.filename) if regular else None
            yield PurePosixPath(one.filename), one.file_size, content
        return
    with tarfile.open(fileobj=_seekable(file, stack, max_bytes)) as tar:
        for member in tar:
            content = tar.extractfile(member) if member.isfile() else None
            yield PurePosixPath(member.name), max(0, member.size), content


def _is_tar(file: IO[bytes]) -> bool:
    found = tarfile.is_tarfile(file)
    file.seek(0)
    return found


def _zip_content(archive: zipfile.ZipFile) -> IO[bytes]:
    """Open the only file of a zip archive."""
    name = _only_file([one.filename for one in archive.infolist() if not one.is_dir()])
    return _zip_member(archive, name)


def _zip_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    try:
        return archive.open(name)
    except RuntimeError as error:  # it has a password, or an unknown compression method
        raise zipfile.BadZipFile(str(error)) from error


def _seekable(file: IO[bytes], stack: ExitStack, max_bytes: float = math.inf) -> IO[bytes]:
    """Return `file`, or a temporary copy if it cannot seek, which archives need."""
    if file.seekable():
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    while piece := file.read(1 << 20):
        if copy.tell() + len(piece) > max_bytes:
            raise OSError(f"it is over the limit of {max_bytes:,} bytes")
        copy.write(piece)
    copy.seek(0)
    return copy


def _only_file(names: list[str]) -> str:
    """Return the name of an archive's only file, or raise `OSError` if it has not just one."""
    files = [name for name in names if not _is_macos_metadata(PurePosixPath(name))]
    if not files:
        raise OSError("the archive holds no file")
    if len(files) > 1:
        shown = ", ".join(files[:_NAMES_SHOWN]) + ", ..." * (len(files) > _NAMES_SHOWN)
        raise OSError(f"the archive holds {len(files)} files ({shown}); unpack it and name one")
    return files[0]


def _is_macos_metadata(path: PurePosixPath) -> bool:
    return "__MACOSX" in path.parts or path.name == ".DS_Store" or path.name.startswith("._")
