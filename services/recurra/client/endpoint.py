"""A service's address and credentials, the gRPC channels made from them, and their errors."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from recurra.client import fork
from recurra.core.errors import BadInput, RecurraError, ServerFull, TooLarge, Unavailable
from recurra.core.limits import MAX_MESSAGE_BYTES
from recurra.wire.status import error_of_call
from recurra.wire.tokens import checked_token

_CA_VARIABLE = "RECURRA_TLS_CA"
_ON_THIS_MACHINE = re.compile(r"(127(\.\d+){3}|localhost|\[::1\]):\d+")
_Options = Sequence[tuple[str, int]]
# Keepalive pings make a server that vanishes an error and not a hang.
_SLOW_PINGS: _Options = [("grpc.keepalive_time_ms", 30_000)]
QUICK_PINGS: _Options = [
    ("grpc.keepalive_time_ms", 2500),
    ("grpc.http2.ping_timeout_ms", 5500),  # a minute by default, whatever keepalive_timeout_ms is
    ("grpc.min_reconnect_backoff_ms", 5000),  # in fact the time limit on making a connection
]
"""For unary calls, which have no heartbeats: the channel drops its connection to a frozen server
after 8 s. Pings go only during calls."""


class Endpoint:
    """A validated address, with the bearer token and TLS credentials to use there.

    The address is `HOST:PORT`, or `grpcs://HOST:PORT` for TLS. A token goes to another machine
    unencrypted only if the address explicitly starts with `grpc://`. If `token` is None, it is
    read from the environment variable named `variable`.
    """

    def __init__(self, address: str, token: str | None, variable: str, ca: str | Path | None):
        scheme, _, self._target = address.rpartition("://")
        if scheme not in ("", "grpc", "grpcs"):
            raise BadInput(f"an address is HOST:PORT or grpcs://HOST:PORT, not {address!r}")
        self.address, local = address, bool(_ON_THIS_MACHINE.fullmatch(self._target))
        token = checked_token(os.environ.get(variable, "").strip() if token is None else token)
        if token and not (scheme or local):
            raise BadInput(
                f"the token would cross the network unencrypted; use grpcs://{address} for TLS, "
                f"or grpc://{address} on a network that you trust"
            )
        self.metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._credentials = None
        if scheme == "grpcs":
            ca = ca or os.environ.get(_CA_VARIABLE)
            self._credentials = grpc.ssl_channel_credentials(Path(ca).read_bytes() if ca else None)
        elif ca:
            raise BadInput(f"a certificate authority needs a TLS address: grpcs://{self._target}")
        self._options = [
            ("grpc.use_local_subchannel_pool", 1),  # or every channel would share one connection
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", int(not local)),
            ("grpc.enable_retries", 0),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
            ("grpc.http2.max_pings_without_data", 0),
        ]

    def connect(self, pings: _Options = _SLOW_PINGS) -> grpc.Channel:
        """Make a blocking channel with a connection of its own, and these keepalive options."""
        fork.check_can_connect(with_asyncio=False)
        options = [*self._options, *pings]
        if self._credentials:
            return grpc.secure_channel(self._target, self._credentials, options)
        return grpc.insecure_channel(self._target, options)

    def connect_async(self, pings: _Options = _SLOW_PINGS) -> grpc.aio.Channel:
        """Make an asyncio channel with a connection of its own, and these keepalive options."""
        fork.check_can_connect(with_asyncio=True)
        options = [*self._options, *pings]
        if self._credentials:
            return grpc.aio.secure_channel(self._target, self._credentials, options)
        return grpc.aio.insecure_channel(self._target, options)

    def error_of(self, failure: grpc.RpcError, request: Any = None) -> RecurraError:
        """Translate a failed call's gRPC error into Recurra's.

        A unary call passes its `request`, whose size tells an oversized message from a full server.
        """
        error = error_of_call(failure)
        # gRPC itself refuses an oversized message, with the code that we use for a full server.
        if isinstance(error, ServerFull) and request and request.ByteSize() > MAX_MESSAGE_BYTES:
            return TooLarge(f"a message may hold {MAX_MESSAGE_BYTES} bytes: {error}")
        if isinstance(error, Unavailable):
            return Unavailable(f"cannot reach {self.address}: {error}")
        return error

    @contextmanager
    def translating_errors(self, request: Any = None) -> Iterator[None]:
        """Raise a `grpc.RpcError` from inside the block as Recurra's error."""
        try:
            yield
        except grpc.RpcError as failure:
            raise self.error_of(failure, request) from None
