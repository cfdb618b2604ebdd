"""How clients and the service connect: addresses, tokens, certificates and gRPC's options.

A bad token or certificate is named here, before gRPC can fail on it obscurely. gRPC ignores a
misspelt option, so the tests check each option by its effect.
"""

from __future__ import annotations

import ipaddress
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from scheduler_service.errors import InputError
from scheduler_service.wire.limits import MAX_REQUEST_BYTES, MAX_RESPONSE_BYTES, MAX_STREAMS

Options = list[tuple[str, int | str]]

DEFAULT_ADDRESS = "127.0.0.1:50051"
TOKEN_VARIABLE = "DYNCP_TOKEN"
# Trailing metadata that tells the service's own status from one that gRPC made up.
REFUSAL_MARK = ("dyncp-refusal", "1")

_FASTEST_PING_MS = 250
_SLOWEST_PING_MS = 10_000
_FORM = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]+)):(?P<port>[0-9]{1,5})")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        match = _FORM.fullmatch(text.strip())
        if not match or int(match["port"]) > 65535:
            raise InputError(
                f"cannot read the address {text!r}; give HOST:PORT with a port up to 65535, "
                "as in 127.0.0.1:50051 or [::1]:50051"
            )
        return cls(match["v6"] or match["name"], int(match["port"]))

    @property
    def is_loopback(self) -> bool:
        """Names other than localhost never count: what they resolve to can change."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def read_token(path: str | Path | None) -> str | None:
    """The token in a file, or else the one in the environment, if any."""
    if path is not None:
        return check_token(_read(path).decode("utf-8-sig", "replace").strip(), str(path))
    if TOKEN_VARIABLE in os.environ:  # even if empty: a secret that failed to load is no "off"
        return check_token(os.environ[TOKEN_VARIABLE].strip(), f"${TOKEN_VARIABLE}")
    return None


def check_token(token: str, origin: str) -> str:
    if not (0 < len(token) <= 4096 and all("!" <= c <= "~" for c in token)):
        raise InputError(
            f"{origin} must hold one token of 1 to 4,096 ASCII characters with no space; "
            "make one with `openssl rand -hex 32`"
        )
    return token


def read_authority(path: str | Path) -> bytes:
    """PEM certificates to trust."""
    content = _read(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise InputError(f"{path} holds no certificate; give a PEM file") from None
    return content


def read_identity(cert: str | Path | None, key: str | Path | None) -> tuple[bytes, bytes]:
    """The PEM private key and certificate chain, in the order in which gRPC takes them."""
    if cert is None or key is None:
        raise InputError("a TLS certificate and its key go together; give both")
    content = _read(key), _read(cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise InputError(
            f"{cert} and {key} are not a certificate and its key; "
            "give both as PEM, the key with no password"
        ) from None
    return content


def _read(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def server_options() -> Options:
    return [
        ("grpc.so_reuseport", 0),  # or a second service would share the port, with no error
        ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        ("grpc.max_send_message_length", MAX_RESPONSE_BYTES),
        # All ranks of a job connect at once, and the default cancels those beyond 1,000.
        ("grpc.server.max_pending_requests", MAX_STREAMS),
        ("grpc.server.max_pending_requests_hard_limit", MAX_STREAMS),
        # gRPC would cancel a call that has queued for 30 s. Callers have deadlines of their own.
        ("grpc.server_max_unrequested_time_in_server", 600),
        # Let ranks ping through a long evaluation.
        ("grpc.http2.min_ping_interval_without_data_ms", _FASTEST_PING_MS // 2),
        # Notice a node that vanished without closing its connections.
        *_keepalive(interval_ms=30_000, timeout_ms=30_000),
    ]


def client_options(timeout_seconds: float) -> Options:
    """Notices a frozen service early enough to try another within `timeout_seconds`."""
    ping_ms = int(min(max(timeout_seconds * 1000 / 8, _FASTEST_PING_MS), _SLOWEST_PING_MS))
    return [
        ("grpc.enable_http_proxy", 0),  # $http_proxy would capture even loopback
        ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
        ("grpc.max_send_message_length", MAX_REQUEST_BYTES),
        # A new channel is then a new connection, free of an old one's backoff, which a load
        # balancer can send to another replica.
        ("grpc.use_local_subchannel_pool", 1),
        *_keepalive(interval_ms=ping_ms, timeout_ms=max(ping_ms, 2000)),
    ]


def set_client_environment() -> None:
    """What gRPC takes only from the environment, when first used. A user's own choice stands."""
    # Its fork handlers crash or hang some children of a process that has calls in flight, such
    # as DataLoader workers. Without them a child is safe, as long as it makes no gRPC call.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or each retry logs a line on every rank


def _keepalive(interval_ms: int, timeout_ms: int) -> Options:
    return [
        ("grpc.keepalive_time_ms", interval_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),  # the one that newer releases obey
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.keepalive_permit_without_calls", 1),
    ]
