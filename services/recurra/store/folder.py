"""The store: `<root>/<name>/<version>/`, and a `live` pointer beside each model's versions."""

import errno
import os
import re
import shutil
import uuid
from pathlib import Path

from recurra.core.errors import BadInput, DamagedModel, UnknownModel
from recurra.store.manifest import Bundle, Manifest, checksum, parse_manifest

_MANIFEST = "manifest.json"
_LIVE = "live"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_VERSION = re.compile(r"[1-9][0-9]{0,8}")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise BadInput(
            f"{name[:110]!r} is not a model name: use up to 100 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit"
        )
    return name


class Store:
    def __init__(self, root: str | Path) -> None:
        if "://" in str(root):
            raise BadInput(f"the store must be a folder, not {root}")
        self.root = Path(root)

    def names(self) -> list[str]:
        found = self.root.iterdir() if self.root.is_dir() else ()
        return sorted(p.name for p in found if _NAME.fullmatch(p.name) and self.versions(p.name))

    def versions(self, name: str) -> list[int]:
        folder = self.root / check_name(name)
        found = folder.iterdir() if folder.is_dir() else ()
        return sorted(int(path.name) for path in found if _VERSION.fullmatch(path.name))

    def resolve(self, reference: str) -> tuple[str, int]:
        """The name and version that `NAME` or `NAME@VERSION` stands for now."""
        name, pinned, version = reference.partition("@")
        versions = self.versions(name) if _NAME.fullmatch(name) else []
        if not versions:
            names = ", ".join(self.names())
            known = f"the models are: {names}" if names else "the store has no models"
            raise UnknownModel(f"unknown model {name[:110]!r}; {known}")
        choices = ", ".join(f"{name}@{number}" for number in versions[-20:])
        if not pinned:
            try:
                version = (self.root / name / _LIVE).read_text("ascii", "replace").strip()
            except FileNotFoundError:
                raise UnknownModel(
                    f"model {name} has no live version; name one: {choices}"
                ) from None
        if version not in map(str, versions):
            error = UnknownModel if pinned else DamagedModel
            which = "version" if pinned else "live version"
            raise error(f"model {name} has no {which} {version[:20]!r}; it has: {choices}")
        return name, int(version)

    def manifest(self, name: str, version: int) -> Manifest:
        return parse_manifest(self._read_file(name, version, _MANIFEST), f"{name}@{version}")

    def read(self, name: str, version: int) -> Bundle:
        """A version with all its files, each checked against the manifest."""
        manifest = self.manifest(name, version)
        files = {file: self._read_file(name, version, file) for file in manifest.files}
        for file, data in files.items():
            if checksum(data) != manifest.files[file]:
                raise DamagedModel(f"model {name}@{version} is damaged: {file} fails its checksum")
        return Bundle(manifest, files)

    def publish(self, name: str, bundle: Bundle, *, promote: bool = True) -> int:
        """Add `bundle` as the next version. It appears whole, by one rename, or not at all."""
        folder = self.root / check_name(name)
        draft = folder / f".draft-{uuid.uuid4().hex}"
        draft.mkdir(parents=True)
        try:
            for file, data in bundle.files.items():
                _write(draft / file, data)
            _write(draft / _MANIFEST, bundle.manifest.model_dump_json(indent=2).encode() + b"\n")
            version = self._take_version(name, draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        if promote:
            _write(draft, f"{version}\n".encode())
            draft.replace(folder / _LIVE)
        return version

    def _take_version(self, name: str, draft: Path) -> int:
        while True:
            version = max(self.versions(name), default=0) + 1
            try:
                draft.rename(draft.with_name(str(version)))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            else:
                return version

    def _read_file(self, name: str, version: int, file: str) -> bytes:
        try:
            return (self.root / name / str(version) / file).read_bytes()
        except OSError as error:
            message = f"model {name}@{version} is damaged: {file}: {error.strerror}"
            raise DamagedModel(message) from error


def _write(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
