"""Uploaded files. An upload is written to a temporary folder, and renamed once it is complete."""

import errno
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from recurra.core.errors import BadInput, ServerFull, TooLarge

_KEPT_S = 24 * 3600
_MAX_FILES = 5_000_000
_SPARE_BYTES = 16 * 2**20  # left free, so that the queue can still be written
_TEMPORARY_PREFIX = ".draft-"


def check_path(path: str) -> str:
    """Return `path` if it is relative and cannot leave its folder, or raise `BadInput`."""
    parts = path.split("/")
    if len(path) > 1000 or len(parts) > 32 or "\0" in path or {"", ".."} & {*parts}:
        raise BadInput(
            f"{path[:110]!r} is not a plain relative path: it may not have `..` or a URL"
        )
    return path


class PartialUpload:
    """An upload that is still arriving, a piece of one file at a time."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._file: BinaryIO | None = None
        self.files = self._bytes = 0
        # A call may be cancelled while a thread still writes for it.
        self._lock, self._discarded = threading.RLock(), False

    def add(self, name: str, data: bytes) -> None:
        """Write `data` to a new file `name`, or append it to the last file if `name` is empty."""
        with self._lock:
            if not self._discarded:
                self._add(name, data)

    def discard(self) -> None:
        """Delete the temporary folder if it is still there, and ignore any later data."""
        with self._lock, suppress(OSError):
            self._discarded = True
            self.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _add(self, name: str, data: bytes) -> None:
        self._bytes += len(data)
        self.files += bool(name)
        if self._bytes > self._max_bytes or self.files > _MAX_FILES:
            raise TooLarge(f"an upload may have {self._max_bytes:,} bytes in {_MAX_FILES:,} files")
        if shutil.disk_usage(self._folder).free < len(data) + _SPARE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if name:
            self.close()
            path = self._folder / check_path(name)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._file = path.open("xb")
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG):
                    raise
                raise BadInput(f"cannot upload {name[:110]!r}: {error.strerror}") from None
        if self._file:
            self._file.write(data)
        elif data:
            raise BadInput("an upload's first message must name a file")

    def close(self) -> None:
        """Flush the current file to disk and close it."""
        with self._lock:
            file, self._file = self._file, None
            if file:
                with file:
                    file.flush()
                    os.fsync(file.fileno())


class Uploads:
    """The folder of complete uploads, each in a subfolder named by its id."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        folder.mkdir(exist_ok=True)
        for partial in folder.glob(f"{_TEMPORARY_PREFIX}*"):
            shutil.rmtree(partial)

    @contextmanager
    def receiving(self) -> Iterator[tuple[str, PartialUpload]]:
        """Yield a new upload's id and writer. It is kept only if the block ends with no error."""
        upload = uuid.uuid4().hex
        partial = PartialUpload(
            temporary := self._folder / f"{_TEMPORARY_PREFIX}{upload}", self._max_bytes
        )
        try:
            temporary.mkdir()
            yield upload, partial
            partial.close()
            temporary.rename(self._folder / upload).touch()
        except OSError as error:
            raise ServerFull(f"the trainer cannot keep the upload: {error.strerror}") from error
        finally:
            partial.discard()

    def folder(self, upload: str) -> Path:
        """Return the folder of a complete upload, or raise `BadInput`."""
        if not (re.fullmatch("[0-9a-f]{32}", upload) and (self._folder / upload).is_dir()):
            raise BadInput(f"there is no upload {upload[:40]!r}; one is kept for a day")
        return self._folder / upload

    def expired(self, needed: Collection[str]) -> list[Path]:
        """Rename old uploads that are not `needed`, and return them for the caller to delete."""
        old = [p for p in self._folder.glob("[!.]*") if p.stat().st_mtime < time.time() - _KEPT_S]
        return [
            p.rename(p.with_name(_TEMPORARY_PREFIX + p.name)) for p in old if p.name not in needed
        ]
