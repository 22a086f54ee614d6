"""Claiming the address to listen on."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recurra.core.errors import BadInput, SetupError


def split(address: str) -> tuple[str, int]:
    """Parse `HOST:PORT`. An IPv6 host loses its brackets."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise BadInput(f"an address is HOST:PORT, such as 127.0.0.1:50051, not {address!r}")
    return host.strip("[]"), int(port)


def listen(address: str) -> socket.socket:
    """Open a listening socket for a one-process server. Unlike `claim`, it works on Windows."""
    with _as_setup_error(address):
        family, sockaddr = _resolve(address)
        return socket.create_server(sockaddr, family=family)


def address_of(bound: socket.socket) -> str:
    """Return the `HOST:PORT` that a socket is bound to."""
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if bound.family == socket.AF_INET6 else f"{host}:{port}"


@contextmanager
def claim(address: str) -> Iterator[str]:
    """Hold `HOST:PORT` with a bound socket, and give the address. Port 0 takes a free one.

    Workers share their port through SO_REUSEPORT, which would let a second server in unnoticed.
    This socket binds without it, so a taken port is an error. It never listens, and while it is
    open only sockets with SO_REUSEPORT can bind the port.
    """
    with _as_setup_error(address):
        family, sockaddr = _resolve(address)
        holder = socket.socket(family)
    with holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past a closed server's port
        with _as_setup_error(address):
            holder.bind(sockaddr)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield address_of(holder)


def _resolve(address: str) -> tuple[socket.AddressFamily, Any]:
    """Return the family and socket address for `HOST:PORT`, preferring IPv4."""
    family, *_, sockaddr = min(socket.getaddrinfo(*split(address), type=socket.SOCK_STREAM))
    return family, sockaddr


@contextmanager
def _as_setup_error(address: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot listen on {address}: {error.strerror}") from error
