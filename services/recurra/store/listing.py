"""Describing stored models without loading them."""

from collections.abc import Iterator

from recurra.api.model_info import ModelInfo
from recurra.core.errors import DamagedModel, UnknownModel
from recurra.store.manifest import Manifest
from recurra.store.store import Store


def describe(name: str, version: int, manifest: Manifest) -> ModelInfo:
    """Return the description of a version, from its manifest alone."""
    shared = {"task", "scores", "recipe", "description", "credit", "license"}
    return ModelInfo(name, version, **manifest.model_dump(include=shared))


def list_models(store: Store) -> list[ModelInfo]:
    """Describe each model's live version. One that cannot be read is listed with the reason."""
    listed = []
    for name in store.names():
        try:
            listed.append(_describe_stored(store, *store.resolve(name)))
        except (DamagedModel, UnknownModel) as error:
            listed.append(ModelInfo(name, problem=str(error)))
    return listed


def list_versions(store: Store) -> Iterator[tuple[ModelInfo, bool]]:
    """Yield every version's description, with whether it is the live one."""
    for live in list_models(store):
        versions = store.versions(live.name)
        if live.version not in versions and store.backend.has(f"{live.name}/live"):
            yield live, True
        for version in versions:
            yield _describe_stored(store, live.name, version), version == live.version


def _describe_stored(store: Store, name: str, version: int) -> ModelInfo:
    try:
        return describe(name, version, store.manifest(name, version))
    except DamagedModel as error:
        return ModelInfo(name, version, problem=str(error))
