"""A store's files in an S3 bucket.

Every request names a key or a prefix under the store's own, so a policy for that prefix is enough.
"""

import posixpath
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from recurra.core.errors import Unavailable
from recurra.io.downloads import explain_s3_error, s3_error_code

POLLED_KEYS = 300  # parsing a longer listing would hold the GIL against live streams
_MARKER = ".changed"


class Bucket:
    """A `StorageBackend` in S3, configured by the usual AWS variables and files."""

    remote = True

    def __init__(self, url: str) -> None:
        import s3fs

        self._url = url.rstrip("/")
        self._bucket, _, prefix = self._url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        # With any concurrency, s3fs sends a HEAD before each GET.
        self._files = s3fs.S3FileSystem(use_listings_cache=False, max_concurrency=1)
        self._polled: dict[str, object] = {}  # each key's stamp when it was last listed
        self._unseen: set[str] = set()  # the keys that this pass over the listing has not reached
        self._next_page = ""

    def exists(self) -> bool:
        return bool(self._page("", MaxKeys=1))

    def list(self, folder: str) -> list[str]:
        start, names = posixpath.join(folder, ""), set()
        for page in self._pages(start, Delimiter="/"):
            keys = [one["Key"] for one in page.get("Contents", ())]
            keys += [one["Prefix"] for one in page.get("CommonPrefixes", ())]
            names |= {key.removeprefix(self._prefix + start).rstrip("/") for key in keys}
        return sorted(names - {""})

    def stamps(self, folder: str) -> dict[str, object]:
        pages = self._pages(posixpath.join(folder, ""))
        return {path: stamp for page in pages for path, stamp in self._stamps_in(page).items()}

    def has(self, path: str) -> bool:
        return path in self._stamps_in(self._page(path, MaxKeys=1))

    def read(self, path: str) -> bytes:
        with self._as_unavailable():
            try:
                return bytes(self._files.cat_file(f"{self._url}/{path}"))
            except PermissionError as error:
                # S3 says "denied" for a missing key to those who may not list the whole bucket.
                if s3_error_code(error) == "AccessDenied" and not self.has(path):
                    raise FileNotFoundError(path) from error
                raise

    def write(self, path: str, data: bytes) -> None:
        with self._as_unavailable():
            self._files.pipe_file(f"{self._url}/{path}", data)

    def create(self, path: str, data: bytes) -> bool:
        with self._as_unavailable():
            for wait_s in (0.1, 0.5, 2, None):
                try:
                    # This mode sends If-None-Match.
                    self._files.pipe_file(f"{self._url}/{path}", data, mode="create")
                    break
                except PermissionError:
                    raise
                except OSError:  # servers word a lost race in several ways
                    if self.has(path):
                        return False
                    # S3 answers 409 while a rival's write is under way, and asks for another try.
                    if wait_s is None:
                        raise
                    time.sleep(wait_s)
        return True

    def remove(self, path: str) -> None:
        # One key at a time, since s3fs does not report what a bulk delete was refused.
        for key in [*self.stamps(path), *[path] * self.has(path)]:
            with suppress(FileNotFoundError), self._as_unavailable():
                self._files.call_s3("delete_object", Bucket=self._bucket, Key=self._prefix + key)

    def probe(self, folder: str, data: bytes) -> None:
        path = posixpath.join(folder, ".probe")
        self.has(path)  # a publisher lists, too
        self.write(path, data)
        # Publishing needs no right to delete. Without it, this one key stays and is used again.
        with suppress(Unavailable):
            self.remove(path)

    def announce_change(self) -> None:
        with suppress(Unavailable):  # the listing shows the change too, only later
            self.write(_MARKER, uuid.uuid4().hex.encode())

    def poll(self, matters: Callable[[str], bool]) -> bool:
        """Compare the next page of the listing with what it held before.

        That sees any change, whoever made it. A store of several pages takes as many polls to go
        through, so there a second request looks at the marker that `announce_change` writes.
        """
        token, self._next_page = self._next_page, ""  # after a failure, the pass starts again
        if not token:
            self._unseen = self._polled.keys() - {_MARKER}
        page = self._page("", token, MaxKeys=POLLED_KEYS)
        found = {path: stamp for path, stamp in self._stamps_in(page).items() if matters(path)}
        next_page = _next_token(page)
        if token or next_page:
            found |= self._stamps_in(self._page(_MARKER, MaxKeys=1))
        self._unseen -= found.keys()
        removed = set() if next_page else self._unseen
        changed = bool(removed) or not found.items() <= self._polled.items()
        self._polled |= found
        for path in removed:
            del self._polled[path]
        self._next_page = next_page
        return changed

    def _stamps_in(self, page: dict[str, Any]) -> dict[str, object]:
        """Map each path in a page of a listing to its size, ETag and modification time."""
        return {
            one["Key"].removeprefix(self._prefix): (one["Size"], one["ETag"], one["LastModified"])
            for one in page.get("Contents", ())
        }

    def _pages(self, start: str, **options: object) -> Iterator[dict[str, Any]]:
        yield (page := self._page(start, "", **options))
        while token := _next_token(page):
            yield (page := self._page(start, token, **options))

    def _page(self, start: str, token: str = "", **options: object) -> dict[str, Any]:
        """List one page of the keys that begin with `start`. A missing bucket has none."""
        if token:
            options["ContinuationToken"] = token
        with suppress(FileNotFoundError), self._as_unavailable():
            return dict(
                self._files.call_s3(
                    "list_objects_v2", Bucket=self._bucket, Prefix=self._prefix + start, **options
                )
            )
        return {}

    @contextmanager
    def _as_unavailable(self) -> Iterator[None]:
        """Turn every S3 error except a missing key into `Unavailable`, with its cause."""
        try:
            yield
        except (FileNotFoundError, Unavailable):
            raise
        except Exception as error:  # the exceptions of botocore and s3fs share no base
            cause = explain_s3_error(error)
            raise Unavailable(f"cannot use the store {self._url}: {cause}") from error


def _next_token(page: dict[str, Any]) -> str:
    return str(page["NextContinuationToken"]) if page.get("IsTruncated") else ""
