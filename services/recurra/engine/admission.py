"""Admission control: limits on how many streams and inputs an engine holds."""

from recurra.core.errors import ServerFull


class Permits:
    """A counting semaphore that never blocks: a request past the limit is refused at once."""

    def __init__(self, limit: int, what: str) -> None:
        self._limit, self._what = limit, what
        self.taken = 0

    def take(self) -> None:
        """Take one permit, or raise `ServerFull` if none is left."""
        if self.taken >= self._limit:
            raise ServerFull(f"the server is full: it allows {self._limit} {self._what}; try later")
        self.taken += 1

    def release(self) -> None:
        """Return one permit."""
        self.taken -= 1
