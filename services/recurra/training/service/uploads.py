"""Uploaded files. A set is written aside, and gets its id only once it is whole."""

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
_MOST_FILES = 5_000_000
_SPARE_BYTES = 16 * 2**20  # left free, so that the queue can still be written
_DRAFT = ".draft-"


def check_path(path: str) -> str:
    parts = path.split("/")
    if len(path) > 1000 or len(parts) > 32 or "\0" in path or {"", ".."} & {*parts}:
        raise BadInput(
            f"{path[:110]!r} is not a plain relative path: it may not have `..` or a URL"
        )
    return path


class Draft:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._file: BinaryIO | None = None
        self.files = self._bytes = 0
        # A call may be cancelled while a thread still writes for it.
        self._lock, self._discarded = threading.RLock(), False

    def add(self, name: str, data: bytes) -> None:
        """Start the file `name`, or go on with the last if it is empty."""
        with self._lock:
            if not self._discarded:
                self._add(name, data)

    def discard(self) -> None:
        """Delete whatever is still aside."""
        with self._lock, suppress(OSError):
            self._discarded = True
            self.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _add(self, name: str, data: bytes) -> None:
        self._bytes += len(data)
        self.files += bool(name)
        if self._bytes > self._most_bytes or self.files > _MOST_FILES:
            raise TooLarge(
                f"an upload may have {self._most_bytes:,} bytes in {_MOST_FILES:,} files"
            )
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
        with self._lock:
            file, self._file = self._file, None
            if file:
                with file:
                    file.flush()
                    os.fsync(file.fileno())


class Uploads:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        folder.mkdir(exist_ok=True)
        for draft in folder.glob(f"{_DRAFT}*"):
            shutil.rmtree(draft)

    @contextmanager
    def receiving(self) -> Iterator[tuple[str, Draft]]:
        """The upload is kept if the block ends with no error."""
        upload = uuid.uuid4().hex
        draft = Draft(aside := self._folder / f"{_DRAFT}{upload}", self._most_bytes)
        try:
            aside.mkdir()
            yield upload, draft
            draft.close()
            aside.rename(self._folder / upload).touch()
        except OSError as error:
            raise ServerFull(f"the trainer cannot keep the upload: {error.strerror}") from error
        finally:
            draft.discard()

    def folder(self, upload: str) -> Path:
        if not (re.fullmatch("[0-9a-f]{32}", upload) and (self._folder / upload).is_dir()):
            raise BadInput(f"there is no upload {upload[:40]!r}; one is kept for a day")
        return self._folder / upload

    def expired(self, needed: Collection[str]) -> list[Path]:
        """Set aside the uploads that are old and not `needed`, for the caller to delete."""
        old = [p for p in self._folder.glob("[!.]*") if p.stat().st_mtime < time.time() - _KEPT_S]
        return [p.rename(p.with_name(_DRAFT + p.name)) for p in old if p.name not in needed]
