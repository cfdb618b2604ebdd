"""The stats as Prometheus metrics."""

from __future__ import annotations

import functools
import heapq
import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from scheduler_service.server.security import Security
from scheduler_service.text import distinct
from scheduler_service.wire.transport import Address
from scheduler_service.wire.v1 import scheduler_pb2 as pb

_log = logging.getLogger(__name__)

# Each rank that is named is a series for Prometheus to store, so a job names only so many.
_CURSORS = 256  # cursors are exported for this many ranks, those furthest behind
_NAMED_RANKS = 64  # in each list of ranks in trouble
_DATASETS = 256  # of a blend, those with the most tokens

_STATES = ("running", "stalled", "paused", "idle", "failed", "finished", "abandoned")
_JOB_GAUGES = {
    "queue_depth": "Plans that are ready and that no rank has taken up",
    "queue_capacity": "Plans that the service makes ahead",
    "completed_iterations": "Iterations that every rank has trained",
    "seconds_since_progress": "Time since a rank took up a plan or reported a step",
    "world_size": "Processes in the launch",
    "revision": "Revision of the cost constants",
    "stage": "The run's stage, counted from 1",
}
_RECENT_GAUGES = {
    "tokens_per_second": "Tokens trained per second of recent steps",
    "measured_step_seconds": "Mean measured time of recent steps",
    "predicted_step_seconds": "Mean predicted time of the same steps",
    "bound_ratio": "Predicted step time over its lower bound",
}
_STATUS_GAUGES = {  # by the field of RunStatus
    "loss": ("loss", "Training loss of the latest iteration"),
    "valid_loss": ("valid_loss", "Loss of the latest validation"),
    "tokens": ("trained_tokens", "Tokens trained on since iteration 0, in all launches and stages"),
    "iterations": ("total_iterations", "The iteration at which the run, or its stage, ends"),
    "seconds_left": ("seconds_left", "Time until then, at this launch's pace"),
}
_JOB_COUNTERS = {
    "planned_iterations": "Plans made",
    "wait_seconds": "The most that any rank has waited for plans and rows",
}
_TOTALS = {
    "samples": "Samples taken up",
    "padding_tokens": "Padding in the plans taken up",
    "shared_tokens": "Tokens not computed, because samples shared a prefix",
    "images": "Images in the plans taken up, with one for each temporal step of a video",
    "patches": "The vision tower's patches in those images",
    "truncated_tokens": "Tokens cut from overlong rows",
    "dropped_tokens": "Tokens in dropped rows",
    "dropped_rows": "Overlong rows dropped",
    "split_rows": "Overlong rows split",
}


class _Snapshot:
    """A Prometheus collector over one answer of GetStats."""

    def __init__(self, stats: pb.ServiceStats) -> None:
        self._families: dict[str, Any] = {}
        self._gauge = functools.partial(self._add, GaugeMetricFamily)
        self._counter = functools.partial(self._add, CounterMetricFamily)
        self._gauge("serving", "0 while starting or draining", stats.state == "serving")
        self._gauge("jobs", "Jobs held", len(stats.jobs))
        self._gauge("planner_version", "Version of the planner", stats.planner_version)
        self._counter("planned_batches", "Submitted batches planned", stats.planned_batches)
        for job in stats.jobs:
            self._add_job(job)
            self._add_datasets(job)
            self._add_ranks(job)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def _add_job(self, job: pb.JobStats) -> None:
        run = {"run_id": job.run_id, "run_name": job.run_name}
        for state in _STATES:
            self._gauge("job_state", "1 for its state", job.state == state, **run, state=state)
        for name, meaning in _JOB_GAUGES.items():
            self._gauge(f"job_{name}", meaning, getattr(job, name), **run)
        for name, meaning in _RECENT_GAUGES.items():
            if job.HasField(name):
                self._gauge(f"job_{name}", meaning, getattr(job, name), **run)
        for field, (name, meaning) in _STATUS_GAUGES.items():
            if job.status.HasField(field):
                self._gauge(f"job_{name}", meaning, getattr(job.status, field), **run)
        for name, meaning in _JOB_COUNTERS.items():
            self._counter(f"job_{name}", meaning, getattr(job, name), **run)
        for name, meaning in _TOTALS.items():
            self._counter(f"job_{name}", meaning, getattr(job.totals, name), **run)
        for mix in job.totals.tokens_by_cp_size:
            size = str(mix.cp_size)
            self._counter("job_tokens", "Tokens taken up", mix.tokens, **run, cp_size=size)
        if job.HasField("planning_seconds"):
            times, meaning = job.planning_seconds, "Time to make a recent plan"
            for share, seconds in (("0.5", times.p50), ("0.9", times.p90), ("0.99", times.p99)):
                self._gauge("job_planning_seconds", meaning, seconds, **run, quantile=share)
        if job.HasField("fit"):
            self._gauge("job_fit_error", "Median error of the cost fit", job.fit.error, **run)
        missing = job.missing_rank_count
        self._gauge("job_missing_ranks", "Ranks never seen here, or lost", missing, **run)

    def _add_datasets(self, job: pb.JobStats) -> None:
        uses = zip(distinct(job.datasets), job.totals.datasets, strict=False)
        for name, use in heapq.nlargest(_DATASETS, uses, key=lambda each: each[1].tokens):
            labels = {"run_id": job.run_id, "run_name": job.run_name, "dataset": name}
            share = use.tokens / job.totals.tokens
            self._counter("job_dataset_tokens", "A dataset's tokens taken up", use.tokens, **labels)
            self._gauge("job_dataset_token_share", "Its share of the job's", share, **labels)
            self._gauge("job_dataset_epochs", "Passes over it in the run", use.epochs, **labels)
            if use.HasField("long_epochs"):
                meaning = "Passes over its long rows, where those have a weight of their own"
                self._gauge("job_dataset_long_epochs", meaning, use.long_epochs, **labels)

    def _add_ranks(self, job: pb.JobStats) -> None:
        hosts = {rank.world_rank: rank.host for rank in job.ranks}

        def labels(rank: int) -> dict[str, str]:
            labels_of_rank = {"world_rank": str(rank), "host": hosts.get(rank, "")}
            return {"run_id": job.run_id, "run_name": job.run_name, **labels_of_rank}

        for each in heapq.nsmallest(_CURSORS, job.ranks, key=lambda rank: rank.cursor):
            meaning = "The next iteration that the rank will take up"
            self._gauge("rank_cursor", meaning, each.cursor, **labels(each.world_rank))
        lost_first = sorted(job.missing_ranks, key=lambda rank: rank not in hosts)
        for rank in lost_first[:_NAMED_RANKS]:
            self._gauge("rank_missing", "Present for a missing rank", 1, **labels(rank))
        for slow in job.slow_ranks[:_NAMED_RANKS]:
            meaning = "Present for a rank that is persistently slower than its work predicts"
            self._gauge("rank_slowdown", meaning, slow.slowdown, **labels(slow.world_rank))
        for rank in job.slowest_ranks[:_NAMED_RANKS]:
            self._gauge("rank_slowest", "Present for the slowest ranks", 1, **labels(rank))

    def _add(self, kind: Any, name: str, meaning: str, value: float, /, **labels: str) -> None:
        if name not in self._families:
            self._families[name] = kind(f"dyncp_{name}", meaning, labels=list(labels))
        self._families[name].add_metric(list(labels.values()), float(value))


class MetricsServer(socketserver.ThreadingTCPServer):
    """Serves /metrics behind the same TLS and token as the gRPC calls."""

    daemon_threads = True
    allow_reuse_address = True

    def __init__(
        self, address: Address, security: Security, read_stats: Callable[[], bytes]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self.security = security
        self._read_stats = read_stats
        self._rendering = threading.Lock()  # many threads at once would starve the event loop
        super().__init__((address.host, address.port), _Handler)
        if context := security.ssl_context():
            # The handshake is left to each request's thread, where a slow peer delays no other.
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, name="dyncp-metrics", daemon=True).start()

    def render(self) -> bytes:
        with self._rendering:
            registry = CollectorRegistry()
            registry.register(_Snapshot(pb.ServiceStats.FromString(self._read_stats())))
            return generate_latest(registry)

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.debug("a metrics request from %s failed", client_address, exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        if not self.server.security.admits(self.headers.get("Authorization", "")):
            self.send_error(HTTPStatus.UNAUTHORIZED, "The bearer token is missing or wrong")
        elif self.path.partition("?")[0] != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND, "Ask for /metrics")
        else:
            body = self.server.render()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Does not log requests, since Prometheus scrapes every few seconds."""
