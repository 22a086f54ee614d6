"""Describing stored models without loading them."""

from recurra.core.errors import RecurraError
from recurra.core.results import ModelInfo
from recurra.store.folder import Store
from recurra.store.manifest import Manifest


def describe(name: str, version: int, manifest: Manifest) -> ModelInfo:
    shared = manifest.model_dump(include={"task", "scores", "recipe", "credit", "license"})
    return ModelInfo(name, version, **shared)


def list_models(store: Store) -> list[ModelInfo]:
    """Each model's live version. One that cannot be read is listed with the reason."""
    listed = []
    for name in store.names():
        try:
            _, version = store.resolve(name)
            listed.append(describe(name, version, store.manifest(name, version)))
        except RecurraError as error:
            listed.append(ModelInfo(name, problem=str(error)))
    return listed
