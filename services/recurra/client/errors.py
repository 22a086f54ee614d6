"""The errors that the clients raise. All derive from `RecurraError`."""

from recurra.core.errors import (
    BadInput,
    DamagedModel,
    InternalError,
    RecurraError,
    ServerFull,
    SetupError,
    StreamExpired,
    TimedOut,
    TooLarge,
    TrainingFailed,
    Unauthenticated,
    Unavailable,
    UnknownModel,
    VersionGone,
)

__all__ = [
    "BadInput",
    "DamagedModel",
    "InternalError",
    "RecurraError",
    "ServerFull",
    "SetupError",
    "StreamExpired",
    "TimedOut",
    "TooLarge",
    "TrainingFailed",
    "Unauthenticated",
    "Unavailable",
    "UnknownModel",
    "VersionGone",
]
