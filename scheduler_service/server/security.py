"""Authentication and TLS for the service's gRPC and HTTP ports."""

from __future__ import annotations

import hmac
import logging
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from scheduler_service.errors import InputError
from scheduler_service.wire.transport import TOKEN_VARIABLE, Address, read_authority, read_identity

_log = logging.getLogger(__name__)
_HEALTH_CALLS = "/grpc.health.v1.Health/"


@dataclass(frozen=True)
class Security:
    token: str | None = field(default=None, repr=False)
    cert: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    allow_unauthenticated: bool = False

    def __post_init__(self) -> None:
        if self.client_ca and not (self.cert or self.key):
            raise InputError("--tls-client-ca needs --tls-cert and --tls-key")
        if self.cert or self.key:  # before any work begins
            read_identity(self.cert, self.key)
        if self.client_ca:
            read_authority(self.client_ca)

    def check_exposure(self, address: Address) -> None:
        """Refuses a non-loopback address unless callers are authenticated.

        TLS without client certificates identifies only the service, so it does not count.
        """
        if address.is_loopback:
            return
        if not (self.token or self.client_ca or self.allow_unauthenticated):
            raise InputError(
                f"{address} is open to other machines, and nothing authenticates them; give "
                f"--token-file, ${TOKEN_VARIABLE} or --tls-client-ca, or on a network that you "
                "trust, --allow-unauthenticated"
            )
        if self.token and not self.cert:
            _log.warning("the token travels to %s in the clear; add --tls-cert", address)

    def admits(self, authorization: str | bytes) -> bool:
        """Whether this `authorization` header carries the token, if one is needed."""
        if self.token is None:
            return True
        header = authorization.encode() if isinstance(authorization, str) else authorization
        scheme, _, token = header.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token, self.token.encode())

    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        if not (self.cert or self.key):
            return None
        authority = read_authority(self.client_ca) if self.client_ca else None
        identity = read_identity(self.cert, self.key)
        return grpc.ssl_server_credentials([identity], authority, authority is not None)

    def ssl_context(self) -> ssl.SSLContext | None:
        """The same TLS for HTTP."""
        if not self.cert:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.cert, self.key)
        if self.client_ca:
            context.load_verify_locations(self.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


class TokenInterceptor(grpc.aio.ServerInterceptor):
    """Requires the token on every call except health checks, so also on reflection."""

    def __init__(self, security: Security) -> None:
        self._security = security

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        header = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if handler_call_details.method.startswith(_HEALTH_CALLS) or self._security.admits(header):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_deny)  # suits every kind of call


async def _deny(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        f"the token is missing or wrong; give it by --scheduler-token-file or ${TOKEN_VARIABLE}",
    )
