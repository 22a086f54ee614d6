"""Where a store's files lie: in a folder, or in an S3 bucket. Paths are relative, with slashes."""

import errno
import os
import posixpath
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from recurra.core.errors import BadInput, Unavailable

_PROBE = bytes(65_536)  # more than a full disk keeps in an inode or a part-used block


class Place(Protocol):
    def exists(self) -> bool: ...

    def list(self, folder: str) -> list[str]:
        """The names in a folder, which need not exist."""

    def has(self, path: str) -> bool: ...

    def read(self, path: str) -> bytes: ...

    def write(self, path: str, data: bytes) -> None:
        """Readers see the old file or the new, and never a part."""

    def create(self, path: str, data: bytes) -> bool:
        """Write only if the file is new. Of those who try at once, one is told True."""

    def remove(self, path: str) -> None:
        """A file or a whole folder, which need not exist."""

    def probe(self, folder: str) -> None:
        """Write a file as a publisher would in `folder`, which need not exist, and remove it."""


def place_at(root: str | Path) -> Place:
    if str(root).startswith("s3://"):
        return Bucket(str(root))
    if "://" in str(root):
        raise BadInput(f"the store must be a folder or s3://BUCKET/PREFIX, not {root}")
    return Folder(Path(root))


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def exists(self) -> bool:
        return self.root.is_dir()

    def list(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.root / folder)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []

    def has(self, path: str) -> bool:
        return (self.root / path).exists()

    def read(self, path: str) -> bytes:
        return (self.root / path).read_bytes()

    def write(self, path: str, data: bytes) -> None:
        write_whole(self.root / path, data)

    def create(self, path: str, data: bytes) -> bool:
        with _drafted(self.root / path, data) as draft:
            try:
                os.link(draft, self.root / path)
            except FileExistsError:
                return False
        return True

    def remove(self, path: str) -> None:
        if (self.root / path).is_dir():
            shutil.rmtree(self.root / path)
        else:
            (self.root / path).unlink(missing_ok=True)

    def probe(self, folder: str) -> None:
        # No folder is made, since removing it again could take it from under a publisher.
        wanted = (self.root / folder).absolute()
        nearest = next(filter(os.path.lexists, [wanted, *wanted.parents]))
        if not nearest.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, f"{nearest} is not a folder")
        name = f".probe-{uuid.uuid4().hex}"
        try:
            Folder(nearest).create(name, _PROBE)
        finally:
            with suppress(OSError):  # it was never made
                (nearest / name).unlink()


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file by one rename, so that a crash or a full disk leaves the old one."""
    with _drafted(path, data) as draft:
        draft.replace(path)


@contextmanager
def _drafted(path: Path, data: bytes) -> Iterator[Path]:
    draft = path.with_name(f".draft-{uuid.uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
    # Or after a power cut, a manifest could outlive the name of a file that it lists.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class Bucket:
    """Keys, region and endpoint come from the usual AWS variables and files."""

    def __init__(self, url: str) -> None:
        import s3fs

        self._url = url.rstrip("/")
        self._files = s3fs.S3FileSystem(use_listings_cache=False)

    def exists(self) -> bool:
        with self._reaching():
            return bool(self._files.exists(self._url.split("/")[2]))

    def list(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), self._reaching():
            return [path.rpartition("/")[2] for path in self._files.ls(f"{self._url}/{folder}")]
        return []

    def has(self, path: str) -> bool:
        with self._reaching():
            return bool(self._files.exists(f"{self._url}/{path}"))

    def read(self, path: str) -> bytes:
        with self._reaching():
            return bytes(self._files.cat_file(f"{self._url}/{path}"))

    def write(self, path: str, data: bytes) -> None:
        with self._reaching():
            self._files.pipe_file(f"{self._url}/{path}", data)

    def create(self, path: str, data: bytes) -> bool:
        with self._reaching():
            for wait_s in (0.1, 0.5, 2, None):
                try:
                    self._files.pipe_file(
                        f"{self._url}/{path}", data, mode="create"
                    )  # If-None-Match
                    break
                except OSError:  # servers word a lost race in several ways
                    if self._files.exists(f"{self._url}/{path}"):
                        return False
                    # S3 answers 409 while a rival's write is under way, and asks for another try.
                    if wait_s is None:
                        raise
                    time.sleep(wait_s)
        return True

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError), self._reaching():
            self._files.rm(f"{self._url}/{path}", recursive=True)

    def probe(self, folder: str) -> None:
        self.list(folder)
        path = posixpath.join(folder, ".probe")
        self.write(path, _PROBE)
        # Publishing needs no right to delete. Without it, this one key stays and is used again.
        with suppress(Unavailable):
            self.remove(path)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception as error:  # botocore's share no base with s3fs's
            raise Unavailable(f"cannot use the store {self._url}: {error}") from error
