"""Claiming the address to listen on."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recurra.core.errors import BadInput, SetupError


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise BadInput(f"an address is HOST:PORT, such as 127.0.0.1:50051, not {address!r}")
    return host.strip("[]"), int(port)


def listen(address: str) -> socket.socket:
    """A listening socket for a server of one process. Unlike `claim`, it works on Windows."""
    with _explaining(address):
        family, place = _resolve(address)
        return socket.create_server(place, family=family)


def address_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if bound.family == socket.AF_INET6 else f"{host}:{port}"


@contextmanager
def claim(address: str) -> Iterator[str]:
    """Hold `HOST:PORT` with a bound socket, and give the address. Port 0 takes a free one.

    Workers share their port through SO_REUSEPORT, which would let a second server in unnoticed.
    This socket binds without it, so a taken port is an error. It never listens, and while it is
    open only sockets with SO_REUSEPORT can bind the port.
    """
    with _explaining(address):
        family, place = _resolve(address)
        holder = socket.socket(family)
    with holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past a closed server's port
        with _explaining(address):
            holder.bind(place)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield address_of(holder)


def _resolve(address: str) -> tuple[socket.AddressFamily, Any]:
    found = socket.getaddrinfo(*split(address), type=socket.SOCK_STREAM)
    family, *_, place = min(found)  # IPv4 first
    return family, place


@contextmanager
def _explaining(address: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot listen on {address}: {error.strerror}") from error
