"""Claiming the address to listen on."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from recurra.core.errors import BadInput, SetupError


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise BadInput(f"an address is HOST:PORT, such as 127.0.0.1:50051, not {address!r}")
    return host.strip("[]"), int(port)


@contextmanager
def claim(address: str) -> Iterator[str]:
    """Hold `HOST:PORT` with a bound socket, and give the address. Port 0 takes a free one.

    Workers share their port through SO_REUSEPORT, which would let a second server in unnoticed.
    This socket binds without it, so a taken port is an error. It never listens, and while it is
    open only sockets with SO_REUSEPORT can bind the port.
    """
    try:
        found = socket.getaddrinfo(*split(address), type=socket.SOCK_STREAM)
        family, *_, place = min(found)  # IPv4 first
        holder = socket.socket(family)
    except OSError as error:
        raise SetupError(f"cannot listen on {address}: {error.strerror}") from error
    with holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past a closed server's port
        try:
            holder.bind(place)
        except OSError as error:
            raise SetupError(f"cannot listen on {address}: {error.strerror}") from error
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        host, port = holder.getsockname()[:2]
        yield f"[{host}]:{port}" if family == socket.AF_INET6 else f"{host}:{port}"
