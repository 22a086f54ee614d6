"""The loaded models of one store."""

import threading
from dataclasses import replace

from recurra import tasks
from recurra.core.errors import DamagedModel, RecurraError
from recurra.core.limits import Limits
from recurra.core.results import ModelInfo
from recurra.engine.streams import Model
from recurra.runtime.arena import Arena
from recurra.runtime.device import Device
from recurra.runtime.loader import Loader
from recurra.store.folder import Store
from recurra.store.listing import describe, list_models
from recurra.store.manifest import Bundle


def load_model(name: str, version: int, bundle: Bundle, device: Device, limits: Limits) -> Model:
    info = describe(name, version, bundle.manifest)
    loader = Loader(bundle, device)
    side = tasks.serving_side(info.task)
    try:
        pipeline = side.load(loader)
    except RecurraError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise DamagedModel(f"model {info.reference} cannot be loaded: {cause}") from error
    info = replace(info, device=device.kind, precision=loader.precision, labels=pipeline.labels)
    return Model(info, bundle.digest, pipeline, Arena(limits.arena_rows, pipeline.state_size))


class Catalog:
    """Loads a version when it is first asked for. A name keeps the version that was live then."""

    def __init__(self, store: Store, device: Device, limits: Limits, *, int8: bool = True) -> None:
        self.store, self.limits = store, limits
        self._device, self._int8 = device, int8
        self._models: dict[str, Model] = {}
        self._problems: dict[str, str] = {}
        self._loading = threading.Lock()

    def loaded(self, reference: str) -> Model | None:
        return self._models.get(reference)

    def get(self, reference: str) -> Model:
        """The model, which may take a moment to load. Any thread may call this."""
        with self._loading:
            if reference not in self._models:
                name, version = self.store.resolve(reference)
                pinned = f"{name}@{version}"
                if pinned not in self._models:
                    self._models[pinned] = self._load(name, version)
                self._models[reference] = self._models[pinned]
            return self._models[reference]

    def list(self) -> list[ModelInfo]:
        """Every model of the store, in the version that its name is served with."""
        return [
            self._models[info.name].info
            if info.name in self._models
            else replace(info, problem=info.problem or self._problems.get(info.reference, ""))
            for info in list_models(self.store)
        ]

    def _load(self, name: str, version: int) -> Model:
        try:
            bundle = self.store.read(name, version)
            if not self._int8:
                bundle = bundle.with_manifest(int8=False)
            return load_model(name, version, bundle, self._device, self.limits)
        except RecurraError as error:
            self._problems[f"{name}@{version}"] = str(error)
            raise
