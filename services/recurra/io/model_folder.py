"""Resolving the files that a model names, which must be its own."""

from pathlib import Path


def file_beside(model: Path, location: str) -> Path | None:
    """Resolve a path that the file `model` names, or return None if it leads out of its folder.

    In a Hugging Face cache every file of a snapshot is a link into its repository's `blobs`, so
    there a link in the model's folder may lead to one of those too.
    """
    folder = model.parent.resolve()
    named = folder / location
    path = named.resolve()
    if path.is_relative_to(folder):
        return path
    blobs = [
        parent.parent / "blobs"
        for parent in folder.parents
        if parent.name == "snapshots" and parent.parent.name.startswith("models--")
    ]
    return path if named.parent.resolve().is_relative_to(folder) and path.parent in blobs else None
