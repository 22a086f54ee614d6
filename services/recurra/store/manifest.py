"""The manifest and files of a model version. `docs/models.md` describes the format."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from recurra.core.errors import DamagedModel

FORMAT = 1

_FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]


class Manifest(BaseModel):
    """The contents of a version's `manifest.json`."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    task: str
    recipe: dict[str, Any]
    scores: dict[str, float] = {}  # on the dev set, as served
    int8: bool = False  # whether the int8 form kept its score, and so may be served
    base: str = ""  # the NAME@VERSION that it was fine-tuned from
    description: str = ""  # by its author, such as its language and what it gets wrong
    credit: str = ""
    license: str = ""
    files: dict[_FileName, str]  # SHA-256 by name


@dataclass(frozen=True)
class Bundle:
    """A model version in memory: its manifest and its files."""

    manifest: Manifest
    files: Mapping[str, bytes]

    def with_manifest(self, **changes: Any) -> "Bundle":
        """Return a copy with some fields of the manifest changed."""
        return Bundle(self.manifest.model_copy(update=changes), self.files)

    @property
    def digest(self) -> bytes:
        """A hash of what the model computes: its task, recipe and files."""
        identity = self.manifest.model_dump(include={"task", "recipe", "files"})
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).digest()


def checksum(data: bytes) -> str:
    """Return a file's SHA-256, as a manifest lists it."""
    return hashlib.sha256(data).hexdigest()


class _Numbered(BaseModel):
    """The one field that every format's manifest has."""

    format: int


def parse_manifest(data: bytes, reference: str) -> Manifest:
    """Parse a manifest, or raise `DamagedModel` if it is invalid or of a newer format."""
    try:
        number = _Numbered.model_validate_json(data).format
        if number > FORMAT:
            raise DamagedModel(
                f"model {reference} has format {number}, and this release reads up to {FORMAT}; "
                "upgrade Recurra"
            )
        return Manifest.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        cause = " ".join([*map(str, first["loc"]), first["msg"]])
        raise DamagedModel(f"model {reference} has a damaged manifest: {cause}") from error
