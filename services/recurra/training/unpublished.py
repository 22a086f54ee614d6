"""A finished model that its store did not take, kept on the local disk until one does."""

from contextlib import suppress
from pathlib import Path

from recurra.core.errors import DamagedModel, RecurraError
from recurra.store.manifest import Bundle
from recurra.store.store import Store
from recurra.training.errors import PublishingFailed

_NAME = "unpublished"


class Unpublished:
    """It lies in `folder` as the only version in a store, so it is read whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._own_store = folder, Store(folder)

    def read(self) -> Bundle | None:
        """The model that an earlier attempt kept, if there is one."""
        try:
            return self._own_store.read(_NAME, 1)
        except DamagedModel:
            return None

    def publish_or_keep(
        self, store: Store, name: str, bundle: Bundle, *, promote: bool, key: str
    ) -> int:
        """Publish `bundle` and return its version, or keep it and raise `PublishingFailed`."""
        try:
            return store.publish(name, bundle, promote=promote, key=key)
        except (OSError, RecurraError) as error:
            # If this disk is full too, the run's last checkpoint still holds the weights.
            with suppress(OSError):
                self._own_store.publish(_NAME, bundle, promote=False, key=_NAME)
            cause = getattr(error, "strerror", None) or error
            raise PublishingFailed(
                f"the model is trained, but could not be published to {store.root}: {cause}"
            ) from error
