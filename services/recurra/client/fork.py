"""Detecting `fork`, after which a child has its parent's connections but none of its threads."""

import os

from recurra.core.errors import SetupError

_ADVICE = "use multiprocessing's spawn or forkserver method, or fork before making any client"

generation = 0
"""How many forks lie between this process and the one that imported the client. An object that
records it when it is made can tell later whether it was inherited."""
inherited: list[object] = []
"""The parent's connections. Collecting one would close it, and wait for a thread that is gone."""
_first_connected_in: dict[bool, int] = {}  # the generation that first used gRPC (True: asyncio)


def _count_fork() -> None:
    global generation
    generation += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def check_can_connect(*, with_asyncio: bool) -> None:
    """Raise `SetupError` if gRPC would hang in this process.

    In a child, gRPC restarts the threads of its blocking API unless told not to, but never the
    poller of its asyncio API.
    """
    if with_asyncio and _first_connected_in.setdefault(True, generation) != generation:
        raise SetupError(
            f"gRPC's asyncio API cannot work after a fork from a process that used it; {_ADVICE}"
        )
    if _first_connected_in.setdefault(False, generation) != generation:
        support = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "1")
        if support.lower() in ("0", "f", "false", "n", "no"):
            raise SetupError(
                f"gRPC cannot work after a fork with GRPC_ENABLE_FORK_SUPPORT={support}; {_ADVICE}"
            )


def inherited_stream() -> SetupError:
    """Make the error for using a parent's stream in a child."""
    return SetupError("this stream was opened before a fork, and only the parent can use it")
