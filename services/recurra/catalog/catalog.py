"""The catalog: the loaded models of one store, kept in sync with it."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from recurra.api.model_info import ModelInfo
from recurra.catalog.loading import load_model, warm_up
from recurra.core.errors import DamagedModel, RecurraError, Unavailable, UnknownModel
from recurra.core.limits import Limits
from recurra.engine.streams import Model
from recurra.runtime.cuda.gather_scatter import gather_scatter_for
from recurra.runtime.device import Device
from recurra.store.listing import list_models
from recurra.store.store import Store

_log = logging.getLogger(__name__)
_RETRY_S = 30.0  # after a failure whose cause may lie outside the store's files
_SYNC_S = 300.0  # bounds the wait for a change that polls are slow to reach in a very large bucket
_COPY_GRACE_S = 600.0  # how long a name is served while its folder has files but no live version
_REMOTE_CHECK_S = 2.0  # how often `get` may ask a remote store about one version


class _Damage(NamedTuple):
    """A record of a failed load, which stops a damaged version being retried at every request."""

    problem: str
    found_at: float
    stamps: dict[str, object]  # of the version's files; it is tried again as soon as they change


class Catalog:
    """Loads a version when it is first asked for, and again if its manifest is replaced.

    A model is never changed: its reference moves to a new one, and streams keep the one they hold.
    A server's catalog learns of changes in `refresh`. Any other learns of them in `get`, where a
    name stays on its version unless that is replaced or removed.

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
        """With `serving`, warm up models, and fall back from a damaged live version."""
        if device.io_binding:
            gather_scatter_for(device)  # tests the device, so its faults are not blamed on a model
        self.store, self.limits = store, limits
        self._device, self._int8, self._serving, self._clock = device, int8, serving, clock
        self._models: dict[str, Model] = {}  # by NAME@VERSION, and by NAME
        self._used_at: dict[Model, float] = {}  # also of those that only open streams still use
        # By NAME@VERSION:
        self._manifests: dict[str, bytes] = {}  # as each loaded version was read
        self._damaged: dict[str, _Damage] = {}
        self._check_at: dict[str, float] = {}
        self._no_live_since: dict[str, float] = {}  # by NAME
        self._sync_at = -math.inf  # when `refresh` must read the store, even if it is unchanged
        self._changes = 0  # counts the models loaded and unloaded
        self._loading = threading.RLock()

    def loaded(self, reference: str) -> Model | None:
        """Return the model for `NAME` or `NAME@VERSION` if it is loaded, without blocking."""
        model = self._models.get(reference)
        if model and "@" in reference:
            self._used_at[model] = self._clock()
        return model

    def models(self) -> list[Model]:
        """List each loaded version, with its newest weights if it was replaced."""
        models = [*self._used_at.copy(), *self._models.copy().values()]
        return list({model.info.reference: model for model in models}.values())

    def get(self, reference: str) -> Model:
        """Return the model for `NAME` or `NAME@VERSION`, loading it if needed."""
        with self._loading:
            if reference in self._models and not self._serving:
                self._sync_if_replaced(self._models[reference].info)
            if reference not in self._models:
                name, version = self.store.resolve(reference)
                if reference == name:
                    self._point_name_at(name, version)
                else:
                    self._current_model(name, version)
            return self._models[reference]

    def list(self) -> list[ModelInfo]:
        """List every model of the store, in the version that its name is served with."""
        listed = []
        for info in list_models(self.store):
            damage = self._damaged.get(info.reference)
            problem = info.problem or (damage.problem if damage else "")
            model = self._models.get(info.name)
            listed.append(replace(model.info if model else info, problem=problem))
        return listed

    def refresh(self, unload_after_s: float) -> bool:
        """Sync the models with the store, and unload those unused for `unload_after_s`.

        Returns whether any was loaded or unloaded.
        """
        before = self._changes
        if self.store.poll() or self._clock() >= self._sync_at:
            self._sync_at = -math.inf  # so that a failure is tried again at the next poll
            loaded = {model.info.name for model in self.models()}
            names = sorted({*self.store.names(), *loaded})
            in_sync = [self._sync(name, follow=True) for name in names]
            self._sync_at = self._clock() + (_SYNC_S if all(in_sync) else _RETRY_S)
        with self._loading:
            self._unload(self._clock() - unload_after_s)
        return self._changes != before

    def _sync_if_replaced(self, info: ModelInfo) -> None:
        """Sync one model if the store no longer holds this version as it was loaded."""
        if self._clock() < self._check_at.get(info.reference, -math.inf):
            return
        wait_s = _REMOTE_CHECK_S if self.store.backend.remote else 0.0
        try:
            if not self._is_current(info.name, info.version):
                self._sync(info.name, follow=info.name in self._models)
        except Unavailable:  # what is loaded goes on working
            wait_s = _RETRY_S
        self._check_at[info.reference] = self._clock() + wait_s

    def _sync(self, name: str, *, follow: bool) -> bool:
        """Reload or drop a model's changed versions, and with `follow` serve its live one.

        Returns False if something is damaged or half-copied, and then keeps serving what it has.
        """
        with self._loading:
            in_sync = not follow or self._sync_name(name)
            for reference in self._models.copy():
                if reference.startswith(f"{name}@"):
                    in_sync &= self._sync_version(self._models[reference])
            return in_sync

    def _sync_name(self, name: str) -> bool:
        """Point a name at its live version, or drop the name if the model has been removed."""
        try:
            self._point_name_at(*self.store.resolve(name))
        except DamagedModel:  # logged when it was found
            return False
        except UnknownModel:
            if name in self._models and self.store.has_files(name):
                since = self._no_live_since.setdefault(name, self._clock())
                if self._clock() - since < _COPY_GRACE_S:
                    return False
            self._models.pop(name, None)
        self._no_live_since.pop(name, None)
        return True

    def _sync_version(self, model: Model) -> bool:
        """Reload a version if it has been replaced, or retire it if it has been removed."""
        name, version = model.info.name, model.info.version
        if self._models.get(name) is not model and not self.store.stamps(name, version):
            self._retire(model)
            return True
        try:
            self._current_model(name, version)
        except DamagedModel:
            return False
        return True

    def _point_name_at(self, name: str, version: int) -> None:
        """Serve `version` under the bare name.

        If it is damaged and a server has no version of that name yet, an earlier one is served.
        """
        try:
            model = self._current_model(name, version)
        except DamagedModel:
            if name in self._models or not self._serving or not (good := self._last_good(name)):
                raise
            model = good
        self._serve(model)

    def _serve(self, model: Model) -> None:
        """Make `model` the one that its bare name stands for."""
        if self._models.get(model.info.name) is not model:
            self._models[model.info.name] = model
            _log.info("serving a model", extra={"model": model.info.reference})

    def _last_good(self, name: str) -> Model | None:
        """Load the most recent of the earlier live versions that is not damaged."""
        for version in self.store.earlier(name):
            with suppress(DamagedModel):
                return self._current_model(name, version)
        return None

    def _is_current(self, name: str, version: int) -> bool:
        """Tell whether a version is loaded, from the manifest that the store holds now."""
        loaded = self._manifests.get(f"{name}@{version}")
        with suppress(DamagedModel):
            return loaded is not None and loaded == self.store.manifest_bytes(name, version)
        return False

    def _current_model(self, name: str, version: int) -> Model:
        """Return a version as the store holds it now, loading it if need be."""
        reference = f"{name}@{version}"
        if not self._is_current(name, version):
            stamps, known = self.store.stamps(name, version), self._damaged.get(reference)
            if known and known.stamps == stamps and self._clock() - known.found_at < _RETRY_S:
                raise DamagedModel(known.problem)
            try:
                manifest = self.store.manifest_bytes(name, version)
                self._install(self._load(name, version), manifest)
            except DamagedModel as error:
                if self._serving and not (known and known.problem == str(error)):
                    facts = {"model": reference, "cause": str(error)}
                    _log.error("not serving a model", extra=facts)
                self._damaged[reference] = _Damage(str(error), self._clock(), stamps)
                raise
        self._damaged.pop(reference, None)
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

    def _install(self, model: Model, manifest: bytes) -> None:
        """Register a newly loaded model, replacing any with the same name and version."""
        info = model.info
        old = self._models.get(info.reference)
        self._models[info.reference], self._manifests[info.reference] = model, manifest
        self._used_at[model] = self._clock()
        self._changes += 1
        facts = {"device": info.device, "precision": info.precision}
        _log.info("loaded a model", extra={"model": info.reference, **facts})
        if old:
            if self._models.get(info.name) is old:
                self._serve(model)
            self._retire(old)

    def _retire(self, model: Model) -> None:
        """Give a model to no new stream. It is freed once its open streams have ended."""
        reference = model.info.reference
        if self._models.get(reference) is model:
            del self._models[reference], self._manifests[reference]
        if not self._serving:  # a server's waits for `refresh`, so that its memory is trimmed
            self._used_at.pop(model, None)

    def _unload(self, unused_since: float) -> None:
        """Unload the versions that no name or stream has used since `unused_since`."""
        for model, used_at in self._used_at.copy().items():
            if model.arena.in_use or self._models.get(model.info.name) is model:
                self._used_at[model] = self._clock()
            elif used_at < unused_since:
                self._retire(model)
                self._used_at.pop(model, None)
                self._changes += 1
                _log.info("unloaded a model", extra={"model": model.info.reference})
