"""The flags that say how to reach a service."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Self

from scheduler_service.flags import seconds
from scheduler_service.wire.transport import TOKEN_VARIABLE

DEFAULT_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class ClientConfig:
    """What the flags below say."""

    addresses: str
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
    token_file: str | None = None
    tls: bool = False
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_server_name: str | None = None

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> Self:
        return cls(
            args.scheduler_addr,
            timeout_seconds=args.scheduler_timeout,
            token_file=args.scheduler_token_file,
            tls=args.scheduler_tls,
            tls_ca=args.scheduler_tls_ca,
            tls_cert=args.scheduler_tls_cert,
            tls_key=args.scheduler_tls_key,
            tls_server_name=args.scheduler_tls_server_name,
        )


def add_client_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `SchedulerClient.from_args` reads."""
    group = parser.add_argument_group("scheduler service")
    group.add_argument(
        "--scheduler-addr",
        metavar="HOST:PORT",
        help="where `dyncp serve` listens; separate replicas by commas, the preferred one first",
    )
    group.add_argument(
        "--scheduler-timeout",
        type=seconds,
        default=DEFAULT_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="how long the service may stay unreachable or silent (default %(default)g)",
    )
    group.add_argument(
        "--scheduler-token-file",
        metavar="FILE",
        help=f"holds the bearer token (default: ${TOKEN_VARIABLE}, if set)",
    )
    group.add_argument(
        "--scheduler-tls",
        action="store_true",
        help="use TLS, trusting public authorities; each flag below implies TLS too",
    )
    group.add_argument("--scheduler-tls-ca", metavar="PEM", help="trust this authority instead")
    group.add_argument(
        "--scheduler-tls-cert", metavar="PEM", help="our certificate, for mutual TLS"
    )
    group.add_argument("--scheduler-tls-key", metavar="PEM", help="its private key")
    group.add_argument(
        "--scheduler-tls-server-name",
        metavar="NAME",
        help="the name in the service's certificate, if it is not the address's host",
    )
