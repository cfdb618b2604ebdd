"""gRPC's channel options. It ignores a misspelt one, so tests check each by its effect."""

from __future__ import annotations

import os

from scheduler_service.wire.limits import MAX_REQUEST_BYTES, MAX_RESPONSE_BYTES, MAX_STREAMS

Options = list[tuple[str, int | str]]

# Trailing metadata that tells the service's own status from one that gRPC made up.
REFUSAL_MARK = ("dyncp-refusal", "1")

_FASTEST_PING_MS = 250
_SLOWEST_PING_MS = 10_000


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
