"""Listing a model's files, in a folder, an archive or a Hugging Face repository."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from recurra.core.errors import BadInput, TooLarge
from recurra.io.archives import is_archive
from recurra.io.downloads import file_name
from recurra.io.files import read_bytes, unpack_into

Files = dict[str, str]
"""Where to read each file from (a path or URL), by its path within the model's folder."""

MAX_FILES, MAX_UNPACKED_BYTES = 10_000, 8 * 2**30
_MAX_LISTING_BYTES = 2**24
_HUB_SCHEME, _HUB = "hf://", "https://huggingface.co"
_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?(?:/(.*))?", re.ASCII)


class _HubFile(BaseModel):
    rfilename: str


class _HubListing(BaseModel):
    """The hub's description of one revision of a repository."""

    sha: str
    siblings: list[_HubFile]


@contextmanager
def listed(source: str) -> Iterator[Files | str]:
    """Yield the files that `source` holds, or where to read it from if it is a single file.

    An archive is unpacked into a temporary folder, which lasts as long as the context.
    """
    if is_archive(file_name(source)) and not Path(source).is_dir():
        with tempfile.TemporaryDirectory(prefix="recurra-") as folder:
            unpack_into(source, Path(folder), MAX_FILES, MAX_UNPACKED_BYTES)
            files = _in_folder(Path(folder))
            yield next(iter(files.values())) if len(files) == 1 else files
    elif source.startswith(_HUB_SCHEME) and not source.endswith(".onnx"):
        yield _on_hub(source)
    elif os.path.isdir(path := os.path.expanduser(source)):  # noqa: PTH111, PTH112
        yield _in_folder(Path(path))
    else:
        yield source


def _in_folder(folder: Path) -> Files:
    """List a folder's files, which may be links, as in a Hugging Face cache. Skip hidden ones."""

    def walk() -> Iterator[Path]:
        for parent, folders, names in os.walk(folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            yield from (Path(parent, name) for name in names if not name.startswith("."))

    if len(paths := list(islice(walk(), MAX_FILES + 1))) > MAX_FILES:
        raise TooLarge(f"{folder} has over {MAX_FILES:,} files; name the model's own folder")
    return {path.relative_to(folder).as_posix(): str(path) for path in sorted(paths)}


def _on_hub(source: str) -> Files:
    """List a public repository's files at one commit. Only those that are read are downloaded."""
    if not (parts := _REPOSITORY.fullmatch(source.removeprefix(_HUB_SCHEME))):
        raise BadInput(f"{source!r:.200} is not of the form hf://OWNER/REPO[@REVISION][/FOLDER]")
    repository, revision, folder = parts[1], parts[2] or "main", (parts[3] or "").strip("/")
    hub = (os.environ.get("HF_ENDPOINT") or _HUB).rstrip("/")
    try:
        data = read_bytes(f"{hub}/api/models/{repository}/revision/{revision}", _MAX_LISTING_BYTES)
        listing = _HubListing.model_validate_json(data)
    except (BadInput, ValidationError) as error:
        cause = error if isinstance(error, BadInput) else "the answer is not a list of files"
        raise BadInput(
            f"cannot list {source}: {cause}. If it is private or gated, fetch it with "
            "`hf download`, and import that folder"
        ) from None
    prefix, base = folder and f"{folder}/", f"{hub}/{repository}/resolve/{quote(listing.sha, '')}"
    names = sorted(one.rfilename for one in listing.siblings if one.rfilename.startswith(prefix))
    return {name.removeprefix(prefix): f"{base}/{quote(name)}" for name in names}
