"""The store: numbered versions of each model, and which one is live. See `docs/models.md`.

A publisher claims a number by creating a file that only one can create, then writes the version
with its manifest last. A version exists once it has a manifest. Claims stay, so no number ever
stands for two models.
"""

import re
from contextlib import suppress
from pathlib import Path

from recurra.core.errors import BadInput, DamagedModel, RecurraError, SetupError, UnknownModel
from recurra.store.backends import backend_at
from recurra.store.manifest import Bundle, Manifest, checksum, parse_manifest

_MANIFEST, _LIVE, _EARLIER, _CLAIMS = "manifest.json", "live", "earlier", ".claims"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_VERSION = re.compile(r"[1-9][0-9]{0,8}")
_MODEL_FILE = re.compile(f"{_NAME.pattern}/({_LIVE}|{_EARLIER}|{_VERSION.pattern}/[^/]+)")
_PROBE = bytes(65_536)  # more than a full disk keeps in an inode or a part-used block


def check_name(name: str) -> str:
    """Return `name`, or raise `BadInput` if it cannot be a model's name."""
    if not _is_name(name):
        raise BadInput(
            f"{name[:110]!r} is not a model name: use up to 100 letters, digits, single dots, "
            "dashes and underscores, starting with a letter or digit"
        )
    return name


def _is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and ".." not in name


class Store:
    """A model repository in a folder or an S3 bucket."""

    def __init__(self, root: str | Path) -> None:
        self.root = root
        self.backend = backend_at(root)

    def poll(self) -> bool:
        """Return whether any model may have changed since the last poll. Not thread-safe."""
        return self.backend.poll(lambda path: bool(_MODEL_FILE.fullmatch(path)))

    def names(self) -> list[str]:
        """List the models that have at least one complete version."""
        return [name for name in sorted(self.backend.list("")) if self._has_any_version(name)]

    def versions(self, name: str) -> list[int]:
        """List a model's complete versions, in ascending order."""
        return [
            number for number in self._numbers(check_name(name)) if self._has_version(name, number)
        ]

    def live(self, name: str) -> int | None:
        """Return the version that the model's bare name stands for, if there is one."""
        if (text := self._read_text(name, _LIVE)) is None:
            return None
        if not _VERSION.fullmatch(text):
            raise DamagedModel(f"model {name} has {text[:20]!r} for its live version")
        return int(text)

    def resolve(self, reference: str) -> tuple[str, int]:
        """Return the name and version that `NAME` or `NAME@VERSION` currently stands for."""
        name, pinned, version = reference.partition("@")
        if _is_name(name):
            if not pinned and (live := self.live(name)):
                return name, live
            if _VERSION.fullmatch(version) and self._has_version(name, int(version)):
                return name, int(version)
        if not self._has_any_version(name):
            names = ", ".join(self.names())
            known = f"the models are: {names}" if names else "the store has no models"
            raise UnknownModel(f"unknown model {name[:110]!r}; {known}")
        choices = ", ".join(f"{name}@{number}" for number in self.versions(name)[-20:])
        which = f"version {version[:20]!r}" if pinned else "live version"
        raise UnknownModel(f"model {name} has no {which}; it has: {choices}")

    def manifest(self, name: str, version: int) -> Manifest:
        """Read and parse a version's manifest."""
        return parse_manifest(self.manifest_bytes(name, version), f"{name}@{version}")

    def manifest_bytes(self, name: str, version: int) -> bytes:
        """Read a version's manifest without parsing it."""
        return self._read_file(name, version, _MANIFEST)

    def stamps(self, name: str, version: int) -> dict[str, object]:
        """Map each file of a version, complete or not, to a value that changes when it does."""
        return self.backend.stamps(f"{name}/{version}")

    def has_files(self, name: str) -> bool:
        """Return whether any version of a model has a file, as one does while being copied."""
        return any(self.stamps(name, number) for number in self._numbers(name))

    def read(self, name: str, version: int) -> Bundle:
        """Read all of a version's files, and check each against the manifest."""
        manifest = self.manifest(name, version)
        files = {file: self._read_file(name, version, file) for file in manifest.files}
        for file, data in files.items():
            if checksum(data) != manifest.files[file]:
                raise DamagedModel(f"model {name}@{version} is damaged: {file} fails its checksum")
        return Bundle(manifest, files)

    def check_writable(self, name: str = "") -> None:
        """Raise the reason why a model, or the model `name`, could not be published here."""
        try:
            for folder in (check_name(name), f"{_CLAIMS}/{name}") if name else ("", _CLAIMS):
                self.backend.probe(folder, _PROBE)
        except OSError as error:
            cause = error.strerror or error
            raise SetupError(f"cannot write to the store {self.root}: {cause}") from error

    def publish(self, name: str, bundle: Bundle, *, promote: bool = True, key: str = "") -> int:
        """Add `bundle` as the next version, and return its number.

        `key` is an idempotency key: a publisher that dies and retries with it finishes the same
        version.
        """
        version = self._claim(check_name(name), key)
        if not self._has_version(name, version):
            manifest = bundle.manifest.model_dump_json(indent=2).encode() + b"\n"
            try:
                for file, data in (*bundle.files.items(), (_MANIFEST, manifest)):
                    self.backend.write(f"{name}/{version}/{file}", data)
            except Exception:
                with suppress(OSError, RecurraError):
                    self.backend.remove(f"{name}/{version}")
                raise
        if promote:
            self._make_live(name, version)
        return version

    def promote(self, name: str, version: int) -> None:
        """Verify a version and make it live."""
        self.read(name, version)  # a damaged version never becomes live
        self._make_live(name, version)

    def earlier(self, name: str) -> list[int]:
        """List the versions that were live before and still exist, the most recent first."""
        if not (words := (self._read_text(name, _EARLIER) or "").split()):
            return []
        live, numbers = self.live(name), dict.fromkeys(map(int, filter(_VERSION.fullmatch, words)))
        return [number for number in numbers if number != live and self._has_version(name, number)]

    def roll_back(self, name: str) -> int:
        """Make the previous live version live again, and return its number."""
        self.resolve(check_name(name))
        if not (earlier := self.earlier(name)):
            raise BadInput(f"no other version of {name} has been live; promote one by its number")
        self.read(name, earlier[0])  # a damaged version never becomes live
        self._write_live(name, earlier[0])
        self._write_earlier(name, earlier[1:])
        return earlier[0]

    def remove(self, name: str, version: int) -> None:
        """Delete a version, whose number stays claimed. A live one must be the model's last."""
        is_live = self.live(name) == version
        if is_live and self.versions(name) != [version]:
            raise BadInput(f"{name}@{version} is live; promote another version or roll back first")
        self.backend.create(f"{_CLAIMS}/{name}/{version}", b"")
        for path in [_LIVE, _EARLIER] * is_live + [f"{version}/{_MANIFEST}", str(version)]:
            self.backend.remove(f"{name}/{path}")
        self.backend.announce_change()

    def _claim(self, name: str, key: str) -> int:
        """Reserve the next version number, or return the one that `key` has already reserved."""
        claims = f"{_CLAIMS}/{name}"
        for version in reversed(self._numbers(claims)) if key else ():
            if self.backend.read(f"{claims}/{version}") == key.encode():
                return version
        version = max([0, *self._numbers(claims), *self._numbers(name)]) + 1
        while not self.backend.create(f"{claims}/{version}", key.encode()):
            version += 1
        return version

    def _make_live(self, name: str, version: int) -> None:
        """Make a version live, and record the previous one for rolling back."""
        with suppress(DamagedModel):  # promoting is how a damaged pointer is mended
            if (live := self.live(name)) and live != version:
                self._write_earlier(name, [live, *self.earlier(name)])
        self._write_live(name, version)

    def _write_live(self, name: str, version: int) -> None:
        self.backend.write(f"{name}/{_LIVE}", f"{version}\n".encode())
        self.backend.announce_change()

    def _write_earlier(self, name: str, versions: list[int]) -> None:
        self.backend.write(f"{name}/{_EARLIER}", "".join(f"{n}\n" for n in versions[:100]).encode())

    def _numbers(self, folder: str) -> list[int]:
        """List the entries of a folder that are version numbers, in ascending order."""
        return sorted(map(int, filter(_VERSION.fullmatch, self.backend.list(folder))))

    def _has_version(self, name: str, version: int) -> bool:
        return self.backend.has(f"{name}/{version}/{_MANIFEST}")

    def _has_any_version(self, name: str) -> bool:
        numbers = self._numbers(name) if _is_name(name) else []
        return any(self._has_version(name, number) for number in reversed(numbers))

    def _read_text(self, name: str, file: str) -> str | None:
        """Read one of a model's small text files, or return None if it is missing."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.backend.read(f"{name}/{file}").decode("ascii", "replace").strip()
        return None

    def _read_file(self, name: str, version: int, file: str) -> bytes:
        try:
            return self.backend.read(f"{name}/{version}/{file}")
        except OSError as error:
            cause = "no such file" if isinstance(error, FileNotFoundError) else error.strerror
            raise DamagedModel(f"model {name}@{version} is damaged: {file}: {cause}") from error
