"""Access control for a service: its bearer token and TLS."""

import hmac
import ipaddress
import os
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from recurra.core.errors import BadInput, SetupError, Unauthenticated
from recurra.wire.tokens import INFERENCE_TOKEN, TRAINING_TOKEN, checked_token

_MIN_TOKEN_CHARS = 16


@dataclass(frozen=True)
class Access:
    """A service's token and TLS credentials. Either may be absent."""

    token: str = field(default="", repr=False)
    tls: tuple[bytes, bytes] | None = field(default=None, repr=False)  # the key, then its chain
    tls_files: tuple[Path, Path] | None = None  # the chain, then the key

    @classmethod
    def for_service(
        cls, variable: str, address: str, allow_open: bool, cert: Path | None, key: Path | None
    ) -> "Access":
        """Read the token from the environment `variable`, and the TLS files.

        Serving other machines with no token needs `allow_open`. `address` has a numeric host.
        """
        tokens = {
            name: os.environ.get(name, "").strip() for name in (INFERENCE_TOKEN, TRAINING_TOKEN)
        }
        token = checked_token(tokens[variable])
        if 0 < len(token) < _MIN_TOKEN_CHARS:
            raise BadInput(f"{variable} needs {_MIN_TOKEN_CHARS} characters or more")
        if token and len(set(tokens.values())) == 1:
            raise BadInput(f"{INFERENCE_TOKEN} and {TRAINING_TOKEN} must differ")
        files = (cert, key) if cert and key else None
        cls(token).check_exposure(variable, address, allow_open)
        return cls(token, _read_tls(cert, key), files)

    def check_exposure(self, variable: str, address: str, allow_open: bool) -> None:
        """Refuse to serve other machines on `address` with no token, unless `allow_open`."""
        host = ipaddress.ip_address(address.rpartition(":")[0].strip("[]"))
        if not (self.token or allow_open or host.is_loopback):
            raise SetupError(
                f"other machines can reach {address}, so set {variable}, or pass "
                "--allow-anyone to serve them with no token"
            )

    def ssl_context(self) -> ssl.SSLContext | None:
        """Return the context for an HTTPS server, if TLS is configured."""
        return _ssl_context(*self.tls_files) if self.tls_files else None

    def listen(self, server: grpc.aio.Server, address: str) -> None:
        """Add `address` to the server's ports, with TLS if it is configured."""
        try:
            if self.tls:
                server.add_secure_port(address, grpc.ssl_server_credentials([self.tls]))
            else:
                server.add_insecure_port(address)
        except RuntimeError as error:
            raise SetupError(f"cannot listen on {address}") from error

    def admit(self, metadata: Iterable[tuple[str, Any]] | None) -> None:
        """Raise `Unauthenticated` unless a call's metadata holds the service's token."""
        given = next((value for key, value in metadata or () if key == "authorization"), "")
        self.check_authorization(given)

    def check_authorization(self, header: str) -> None:
        """Raise `Unauthenticated` unless an `authorization` header holds the service's token."""
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("this service needs a token, as `authorization: Bearer TOKEN`")
        if not hmac.compare_digest(token.encode(errors="replace"), self.token.encode()):
            raise Unauthenticated("the token is not this service's")


def _read_tls(cert: Path | None, key: Path | None) -> tuple[bytes, bytes] | None:
    """Read and validate a private key and its certificate chain, if they are given."""
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise BadInput("TLS needs both --tls-cert and --tls-key")
    pair = key.read_bytes(), cert.read_bytes()
    _ssl_context(cert, key)  # gRPC would only say that it cannot listen
    return pair


def _ssl_context(cert: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise BadInput(f"{cert} and {key} are not a PEM certificate and its plain key") from error
    return context
