"""Keeping hostile web pages out.

A browser lets any page reach a server on the user's machine or network: by a form, by a WebSocket,
or by pointing a name of its own at the server's address (DNS rebinding). The first two carry the
page's `Origin`, and the last carries its name as the `Host`.
"""

import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from aiohttp import web

from recurra.core.errors import BadInput
from recurra.web.responses import Forbidden

_LOOPBACK = frozenset({"localhost", "127.0.0.1", "[::1]"})
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_HOST = re.compile(r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]")


@dataclass(frozen=True)
class OriginPolicy:
    """The host names that a server answers to, and the other sites whose pages may call it."""

    hosts: frozenset[str] | None  # None for any
    origins: frozenset[str] = frozenset()
    host_option: str = "--allow-host"  # how the user adds a host name, for the error message

    @classmethod
    def for_address(
        cls, address: str, hosts: Collection[str], origins: Collection[str]
    ) -> "OriginPolicy":
        """Return the policy of a server on the numeric `address`, with the user's two lists.

        A server that other machines can reach answers to any name, unless `hosts` lists some.
        """
        own = address.rpartition(":")[0]
        listed = frozenset(map(_checked_origin, origins))
        ip = ipaddress.ip_address(own.strip("[]"))
        if not (hosts or ip.is_loopback):
            return cls(None, listed)
        # To a browser 0.0.0.0 is this machine, and some let any site reach it.
        return cls(local_hosts([*hosts, *([] if ip.is_unspecified else [own])]), listed)

    def check(self, request: web.BaseRequest) -> str | None:
        """Raise `Forbidden` unless the request is allowed. Return its origin if that is listed."""
        headers = request.headers
        host, origin = headers.get("Host", "").lower(), headers.get("Origin")
        if self.hosts is not None:
            name, _, port = host.rpartition(":")
            if (name if port.isdecimal() else host) not in self.hosts:
                raise Forbidden(f"unknown Host {host!r:.100}; name it with {self.host_option}")
        if origin is None:
            # An image or a script that another site embeds is fetched with no Origin.
            embedded = headers.get("Sec-Fetch-Mode") == "no-cors"
            if embedded and headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
                raise Forbidden("the request comes from another site")
            return None
        if origin.lower() in self.origins:
            return origin
        # Only a checked Host shows that a page of the same origin is the server's own.
        if self.hosts is None or origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise Forbidden(f"the request comes from another site, {origin!r:.100}")
        return None


def local_hosts(more: Collection[str]) -> frozenset[str]:
    """Return this machine's own names with `more`, after validating those."""
    for host in more:
        if not _HOST.fullmatch(host.lower()):
            raise BadInput(f"a host is a name with no port, such as example.com, not {host!r:.100}")
    return _LOOPBACK | {host.lower() for host in more}


def preflight_response(request: web.BaseRequest) -> web.Response:
    """Answer a CORS preflight request from a listed origin."""
    headers = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)


def share_with(origin: str, response: web.StreamResponse) -> None:
    """Let a page of the listed `origin` read a response."""
    response.headers["Access-Control-Allow-Origin"] = origin
    response.headers["Access-Control-Expose-Headers"] = "*"
    response.headers.add("Vary", "Origin")


def _checked_origin(given: str) -> str:
    """Validate an origin, and return it as a browser would send it."""
    origin = given.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise BadInput(
            f"an origin is SCHEME://HOST[:PORT], such as https://example.com, not {given!r:.100}"
        )
    return _DEFAULT_PORT.sub(r"\1\2", origin)
