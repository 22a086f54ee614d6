"""Storage backends for a store: a local folder, or an S3 bucket."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from recurra.core.errors import BadInput
from recurra.store.bucket import Bucket


class StorageBackend(Protocol):
    """The file operations that a store needs. Paths are relative, with forward slashes."""

    remote: bool  # whether each call is a network request

    def exists(self) -> bool:
        """Return whether the folder or bucket exists."""

    def list(self, folder: str) -> list[str]:
        """List the names in a folder, which need not exist."""

    def stamps(self, folder: str) -> dict[str, object]:
        """Map each file of a folder to a value that changes whenever the file does."""

    def has(self, path: str) -> bool:
        """Return whether the file exists."""

    def read(self, path: str) -> bytes:
        """Return a file's contents, or raise `FileNotFoundError`."""

    def write(self, path: str, data: bytes) -> None:
        """Write a file atomically: readers see the old one or the new, and never a part."""

    def create(self, path: str, data: bytes) -> bool:
        """Write a file only if it is new. Of several concurrent callers, exactly one gets True."""

    def remove(self, path: str) -> None:
        """Remove a file or a whole folder, which need not exist."""

    def probe(self, folder: str, data: bytes) -> None:
        """Write a file as a publisher would in `folder`, which need not exist, and remove it."""

    def announce_change(self) -> None:
        """Have the next `poll` of every reader return True."""

    def poll(self, matters: Callable[[str], bool]) -> bool:
        """Return whether a path that `matters` may have changed since the last poll.

        Only one thread may call this.
        """


def backend_at(root: str | Path) -> StorageBackend:
    """Return the backend for a folder's path or an `s3://` URL."""
    if str(root).startswith("s3://"):
        return Bucket(str(root))
    if "://" in str(root):
        raise BadInput(f"the store must be a folder or s3://BUCKET/PREFIX, not {root}")
    return Folder(Path(root))


class Folder:
    """A `StorageBackend` on the local file system."""

    remote = False

    def __init__(self, root: Path) -> None:
        self.root = root

    def exists(self) -> bool:
        return self.root.is_dir()

    def list(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.root / folder)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []

    def stamps(self, folder: str) -> dict[str, object]:
        found: dict[str, object] = {}
        with suppress(PermissionError):  # reading its files will name the cause
            for name in self.list(folder):
                with suppress(FileNotFoundError):
                    stat = (self.root / folder / name).stat()
                    found[f"{folder}/{name}"] = stat.st_size, stat.st_ctime_ns
        return found

    def has(self, path: str) -> bool:
        return (self.root / path).exists()

    def read(self, path: str) -> bytes:
        return (self.root / path).read_bytes()

    def write(self, path: str, data: bytes) -> None:
        write_whole(self.root / path, data)

    def create(self, path: str, data: bytes) -> bool:
        with _temporary_file(self.root / path, data) as temporary:
            try:
                os.link(temporary, self.root / path)
            except FileExistsError:
                return False
        return True

    def remove(self, path: str) -> None:
        if (self.root / path).is_dir():
            shutil.rmtree(self.root / path)
        else:
            (self.root / path).unlink(missing_ok=True)

    def probe(self, folder: str, data: bytes) -> None:
        # No folder is made, since removing it again could take it from under a publisher.
        wanted = (self.root / folder).absolute()
        nearest = next(filter(os.path.lexists, [wanted, *wanted.parents]))
        if not nearest.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, f"{nearest} is not a folder")
        name = f".probe-{uuid.uuid4().hex}"
        try:
            Folder(nearest).create(name, data)
        finally:
            with suppress(OSError):  # it was never made
                (nearest / name).unlink()

    def announce_change(self) -> None:
        pass

    def poll(self, matters: Callable[[str], bool]) -> bool:
        return True  # reading what is served costs less than walking the whole folder


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file by one rename, so that a crash or a full disk leaves the old one."""
    with _temporary_file(path, data) as temporary:
        temporary.replace(path)


@contextmanager
def _temporary_file(path: Path, data: bytes) -> Iterator[Path]:
    """Write `data` durably beside `path`, for the caller to rename or link into place."""
    temporary = path.with_name(f".draft-{uuid.uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)
    # Sync the folder too, or after a power cut a manifest could list a file that is missing.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
