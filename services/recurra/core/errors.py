"""Errors that a user can act on. Any other exception is a bug of ours."""

from typing import Self


class RecurraError(Exception):
    """The base of our errors. A message says what arrived, what was expected and what to try."""

    index: int | None = None
    """Which of a call's inputs the error is about, counted from 0, if it is about one."""
    _detail: str | None = None

    @property
    def detail(self) -> str:
        """The message without the name of its input."""
        return str(self) if self._detail is None else self._detail

    def of_input(self, index: int, name: str = "") -> Self:
        """Return a copy of this error that is about the input at `index`.

        Its message starts with `name`, or else with "input N".
        """
        error = type(self)(f"{name or input_name(index)}: {self.detail}")
        error.index, error._detail = index, self.detail
        return error


def input_name(index: int) -> str:
    """Return how messages name the input at `index`. They count from 1."""
    return f"input {index + 1}"


class BadInput(RecurraError):
    """A request, chunk, file, recipe or option is malformed."""


class TooLarge(RecurraError):
    """An input is past a stated limit."""


class UnknownModel(RecurraError):
    """The store has no such model or version."""


class VersionGone(RecurraError):
    """The model version that a state began on was removed or replaced, so it cannot go on."""


class DamagedModel(RecurraError):
    """A model's folder is incomplete, altered, or of a newer format."""


class ServerFull(RecurraError):
    """The server holds as much work as it may. Try again later, or elsewhere."""


class StreamExpired(RecurraError):
    """A stream was quiet for longer than the server's idle limit."""


class Unavailable(RecurraError):
    """The server cannot be reached, or is shutting down."""


class TimedOut(RecurraError):
    """The caller's own time limit ran out."""


class Unauthenticated(RecurraError):
    """The call has no token, or the wrong one."""


class SetupError(RecurraError):
    """This machine lacks what was asked for: a package, a device or a port."""


class TrainingFailed(RecurraError):
    """Training or export went wrong, and nothing was published."""


class InternalError(RecurraError):
    """A model or the server failed on valid input. The server's log has the details."""


INPUT_ERRORS = (BadInput, TooLarge, InternalError)
"""The errors that an input can cause, and would cause again."""
