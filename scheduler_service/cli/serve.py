"""`dyncp serve`: plans for one or more datasets, over gRPC."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import re
import resource
import sys
from dataclasses import fields
from pathlib import Path

from scheduler_service.data import DataSource, add_source_arguments, open_dataset, source_from_args
from scheduler_service.data.storage.cache import Cache
from scheduler_service.errors import InputError
from scheduler_service.flags import positive_int, seconds
from scheduler_service.server.lifecycle import Listeners, Replica
from scheduler_service.server.security import Security
from scheduler_service.server.settings import ServerSettings
from scheduler_service.server.tasks import Tasks
from scheduler_service.wire.transport import DEFAULT_ADDRESS, TOKEN_VARIABLE, Address, read_token

_log = logging.getLogger(__name__)
_SETTINGS = {
    "lookahead": (positive_int, "N", "plans made ahead of each job's fastest rank"),
    "max_jobs": (positive_int, "N", "jobs held at once"),
    "stall_seconds": (seconds, "S", "the stats call a job stalled after this long"),
    "evict_seconds": (seconds, "S", "forget a job that has had no stream for this long"),
    "drain_seconds": (seconds, "S", "on SIGTERM, keep open streams going for this long"),
    "work_seconds": (seconds, "S", "CPU time that one plan, or one job's index, may take"),
    "work_gib": (float, "GIB", "memory that all planning and indexing for jobs may take at once"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "datasets",
        nargs="*",
        metavar="[NAME=]PATH",
        help="a dataset; NAME defaults to the path's last part, without its extension",
    )
    add_source_arguments(parser)
    parser.add_argument(
        "--no-dataset", action="store_true", help="only plan batches that clients submit"
    )

    group = parser.add_argument_group("addresses (port 0 takes any free port)")
    group.add_argument(
        "--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="(default %(default)s)"
    )
    group.add_argument("--metrics-listen", metavar="HOST:PORT", help="serve Prometheus's /metrics")
    group.add_argument(
        "--health-listen", metavar="HOST:PORT", help="also serve gRPC health alone, without TLS"
    )

    group = parser.add_argument_group("security")
    group.add_argument(
        "--token-file",
        metavar="FILE",
        help=f"holds the bearer token that callers need (default: ${TOKEN_VARIABLE}, if set)",
    )
    group.add_argument("--tls-cert", type=Path, metavar="PEM", help="the service's certificate")
    group.add_argument("--tls-key", type=Path, metavar="PEM", help="its private key")
    group.add_argument(
        "--tls-client-ca", type=Path, metavar="PEM", help="callers need a certificate from this"
    )
    group.add_argument(
        "--allow-unauthenticated",
        action="store_true",
        help="listen beyond loopback with no token and no client certificates",
    )

    group = parser.add_argument_group("jobs")
    for field in fields(ServerSettings):
        kind, metavar, meaning = _SETTINGS[field.name]
        group.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=kind,
            default=field.default,
            metavar=metavar,
            help=f"{meaning} (default %(default)g)",
        )


def run(args: argparse.Namespace) -> int:
    sources = _named_sources(args)
    addresses = (args.metrics_listen, args.health_listen)
    metrics, health = (None if text is None else Address.parse(text) for text in addresses)
    settings = ServerSettings(**{name: getattr(args, name) for name in _SETTINGS})
    replica = Replica(
        Listeners(Address.parse(args.listen), health, metrics),
        Security(
            token=read_token(args.token_file),
            cert=args.tls_cert,
            key=args.tls_key,
            client_ca=args.tls_client_ca,
            allow_unauthenticated=args.allow_unauthenticated,
        ),
        settings,
    )
    cache_dir = Path(args.cache_dir) if args.cache_dir else None

    def load() -> Tasks:
        datasets = {
            name: open_dataset(source, cache_dir=cache_dir, progress=sys.stderr.isatty())
            for name, source in sources.items()
        }
        for name, dataset in datasets.items():
            _log.info("dataset %s: %d rows, %d skipped", name, len(dataset), dataset.skipped_rows)
            for line in () if sys.stderr.isatty() else dataset.passed_over:  # else shown already
                _log.warning("dataset %s: %s", name, line)
        return Tasks(datasets, settings, cache_dir)

    _prepare_process()
    if sources:
        Cache(cache_dir)  # if it needs a temporary folder, this process must remove that
    replica.run(load)
    return 0


def _named_sources(args: argparse.Namespace) -> dict[str, DataSource]:
    if args.no_dataset:
        if args.datasets or args.sft_mock_dataset_config_json:
            raise InputError("--no-dataset contradicts the data that was given; drop one of them")
        return {}
    if not args.datasets:
        return {"mock": source_from_args(None, args)}
    sources: dict[str, DataSource] = {}
    for word in args.datasets:
        named = None if os.path.lexists(word) else re.fullmatch(r"([\w.@-]+)=(.+)", word)
        path = named[2] if named else word
        source = source_from_args(path, args)
        split = path.removeprefix(source.path)  # "@validation", or nothing
        name = named[1] if named else Path(os.path.abspath(source.path)).stem + split  # noqa: PTH100
        if name in sources:
            raise InputError(f"two datasets are named {name!r}; name each, as in NAME={path}")
        sources[name] = source
    return sources


def _prepare_process() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("scheduler_service").setLevel(logging.INFO)
    # Each rank holds a connection, and the usual soft limit is 1,024 descriptors.
    with contextlib.suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # The event loop gives up the GIL for every message, and must win it back from other threads.
    sys.setswitchinterval(0.0005)
