"""Admission: counting the work that an engine holds."""

from recurra.core.errors import ServerFull


class Permits:
    """A count with a ceiling. Work past it is refused at once, never queued."""

    def __init__(self, limit: int, what: str) -> None:
        self._limit, self._what = limit, what
        self.taken = 0

    def take(self) -> None:
        if self.taken >= self._limit:
            raise ServerFull(f"the server is full: it allows {self._limit} {self._what}; try later")
        self.taken += 1

    def give_back(self) -> None:
        self.taken -= 1
