"""Unpacking a compressed file, or an archive of one file, by the ending of its name."""

import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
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


def _is_tar(file: IO[bytes]) -> bool:
    found = tarfile.is_tarfile(file)
    file.seek(0)
    return found


def _zip_content(archive: zipfile.ZipFile) -> IO[bytes]:
    """Open the only file of a zip archive."""
    name = _only_file([one.filename for one in archive.infolist() if not one.is_dir()])
    try:
        return archive.open(name)
    except RuntimeError as error:  # it has a password, or an unknown compression method
        raise zipfile.BadZipFile(str(error)) from error


def _seekable(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    """Return `file`, or a temporary copy if it cannot seek, which archives need."""
    if file.seekable():
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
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
