"""Keeping a trained model on the local disk when its store refuses it, to publish it later."""

from contextlib import suppress
from pathlib import Path

from recurra.core.errors import DamagedModel, RecurraError
from recurra.store.manifest import Bundle
from recurra.store.store import Store
from recurra.training.errors import PublishingFailed

_NAME = "unpublished"


class Unpublished:
    """A trained model that waits to be published.

    It is the only version in a private store in `folder`, so it is read whole or not at all.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._own_store = folder, Store(folder)

    def read(self) -> Bundle | None:
        """Return the model that an earlier attempt kept, if there is one."""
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
