"""The loaded models of one store, kept in step with it."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from recurra.catalog.loading import load_model, warm_up
from recurra.core.errors import DamagedModel, RecurraError, UnknownModel
from recurra.core.limits import Limits
from recurra.core.results import ModelInfo
from recurra.engine.streams import Model
from recurra.runtime.device import Device
from recurra.runtime.mover import mover_for
from recurra.store.listing import list_models
from recurra.store.store import Store

_log = logging.getLogger(__name__)
_RETRY_DAMAGED_S = 30.0


class Catalog:
    """Loads a version when it is first asked for. Only `refresh` moves a name to another.

    `loaded` never waits. The other methods may, and any thread may call them.
    """

    def __init__(
        self,
        store: Store,
        device: Device,
        limits: Limits,
        *,
        int8: bool = True,
        serving: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """When `serving`, models are warmed, and a bad live version gives way to an earlier one."""
        if device.bound:
            mover_for(device)  # so that a device that does not work is no model's fault
        self.store, self.limits = store, limits
        self._device, self._int8, self._serving, self._clock = device, int8, serving, clock
        self._models: dict[str, Model] = {}  # by NAME@VERSION, and by NAME
        self._used_at: dict[Model, float] = {}
        self._damaged: dict[str, tuple[str, float]] = {}  # why and when, by NAME@VERSION
        self._loading = threading.RLock()

    def loaded(self, reference: str) -> Model | None:
        model = self._models.get(reference)
        if model and "@" in reference:
            self._used_at[model] = self._clock()
        return model

    def models(self) -> list[Model]:
        return list(dict.fromkeys(self._models.copy().values()))

    def get(self, reference: str) -> Model:
        with self._loading:
            if reference not in self._models:
                name, version = self.store.resolve(reference)
                if reference == name:
                    self._follow(name, version)
                else:
                    self._version(name, version)
            return self._models[reference]

    def list(self) -> list[ModelInfo]:
        """Every model of the store, in the version that its name is served with."""
        listed = []
        for info in list_models(self.store):
            problem = info.problem or self._damaged.get(info.reference, ("",))[0]
            model = self._models.get(info.name)
            listed.append(replace(model.info if model else info, problem=problem))
        return listed

    def refresh(self, unload_after_s: float) -> None:
        """Move each name to its live version, and unload the versions that nobody uses."""
        served = [reference for reference in self._models.copy() if "@" not in reference]
        for name in sorted({*self.store.names(), *served}):
            with self._loading:
                try:
                    self._follow(*self.store.resolve(name))
                except UnknownModel:
                    self._models.pop(name, None)
                except DamagedModel:  # logged when it was found; what is served stays
                    continue
        with self._loading:
            self._unload(self._clock() - unload_after_s)

    def _follow(self, name: str, version: int) -> None:
        try:
            model = self._version(name, version)
        except DamagedModel:
            if name in self._models or not self._serving:
                raise
            if (good := self._last_good(name)) is None:
                raise
            model = good
        if self._models.get(name) is not model:
            self._models[name] = model
            _log.info("serving a model", extra={"model": model.info.reference})

    def _last_good(self, name: str) -> Model | None:
        for version in self.store.earlier(name):
            try:
                return self._version(name, version)
            except DamagedModel:
                continue
        return None

    def _version(self, name: str, version: int) -> Model:
        reference = f"{name}@{version}"
        if reference not in self._models:
            problem, found_at = self._damaged.get(reference, ("", 0.0))
            if problem and self._clock() - found_at < _RETRY_DAMAGED_S:
                raise DamagedModel(problem)
            try:
                self._models[reference] = model = self._load(name, version)
            except DamagedModel as error:
                if self._serving and str(error) != problem:
                    _log.error(
                        "not serving a model", extra={"model": reference, "cause": str(error)}
                    )
                self._damaged[reference] = str(error), self._clock()
                raise
            self._damaged.pop(reference, None)
            self._used_at[model] = self._clock()
            facts = {"device": model.info.device, "precision": model.info.precision}
            _log.info("loaded a model", extra={"model": reference, **facts})
        return self._models[reference]

    def _load(self, name: str, version: int) -> Model:
        bundle = self.store.read(name, version)
        if not self._int8:
            bundle = bundle.with_manifest(int8=False)
        model = load_model(name, version, bundle, self._device, self.limits)
        if self._serving:
            try:
                warm_up(model)
            except RecurraError as error:
                raise DamagedModel(f"model {model.info.reference} fails on any input") from error
        return model

    def _unload(self, unused_since: float) -> None:
        for model in self._used_at.copy():
            if model.arena.in_use or self._models.get(model.info.name) is model:
                self._used_at[model] = self._clock()
            elif self._used_at[model] < unused_since:
                del self._used_at[model]
                if self._models.get(model.info.reference) is model:
                    del self._models[model.info.reference]
                    _log.info("unloaded a model", extra={"model": model.info.reference})
