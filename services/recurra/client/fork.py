"""What a client can use in a process made by `fork`, which copies none of the parent's threads."""

import os

from recurra.core.errors import SetupError

_ADVICE = "use multiprocessing's spawn or forkserver method, or fork before making any client"

generation = 0
"""How many forks lie between this process and the one that imported the client."""
inherited: list[object] = []
"""The parent's connections. Collecting one would close it, and wait for a thread that is gone."""
_first_connected_in: dict[bool, int] = {}  # the generation, by whether it was for asyncio


def _count_fork() -> None:
    global generation
    generation += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def check_can_connect(*, with_asyncio: bool) -> None:
    """Raise if gRPC would hang in this process. It restarts the threads of its blocking API in a
    child, unless told not to, but never the poller of its asyncio API."""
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
    return SetupError("this stream was opened before a fork, and only the parent can use it")
