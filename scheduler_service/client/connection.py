"""A channel to one replica at a time, and the rules for moving to the next."""

from __future__ import annotations

import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc
from grpc import StatusCode

from scheduler_service.errors import DyncpError, InputError, ServiceError
from scheduler_service.wire.options import client_options
from scheduler_service.wire.text import plain
from scheduler_service.wire.v1.scheduler_pb2_grpc import SchedulerStub

T = TypeVar("T")

_log = logging.getLogger(__name__)
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
_WARN_AFTER_SECONDS = 5.0

_FINAL: dict[StatusCode, type[DyncpError]] = {
    StatusCode.INVALID_ARGUMENT: InputError,
    StatusCode.UNAUTHENTICATED: ServiceError,
    StatusCode.PERMISSION_DENIED: ServiceError,
}
_FINAL_FOR_ONE_REPLICA: dict[StatusCode, type[DyncpError]] = {
    StatusCode.NOT_FOUND: InputError,
    StatusCode.FAILED_PRECONDITION: InputError,
    StatusCode.RESOURCE_EXHAUSTED: ServiceError,
    StatusCode.ABORTED: ServiceError,
    StatusCode.UNIMPLEMENTED: ServiceError,
}

_SILENT = "it is silent; see `dyncp stats`, or raise --scheduler-timeout"
_TLS_HINT = "check that the --scheduler-tls flags match the service's"
_START_HINT = "start `dyncp serve` there, or correct --scheduler-addr"
# gRPC's transport errors run to several lines. These fragments tell them apart.
_EXPLANATIONS = (
    ("is indexing", "it is still indexing; wait until it is ready, or raise --scheduler-timeout"),
    ("is draining", "it is shutting down; start it again, or list another replica"),
    ("connection refused", f"connection refused; {_START_HINT}"),
    ("resolving", "the host name does not resolve; correct --scheduler-addr"),
    ("dns resolution", "the host name does not resolve; correct --scheduler-addr"),
    ("ping timeout", _SILENT),
    ("watchdog", _SILENT),
    ("timed out", _SILENT),
    ("ssl", f"the TLS handshake failed; {_TLS_HINT}"),
    ("tls", f"the TLS handshake failed; {_TLS_HINT}"),
    ("verification", f"its certificate is for another name; {_TLS_HINT}"),
    ("peer name", f"its certificate is for another name; {_TLS_HINT}"),
    ("http/1", f"it is not a gRPC service; {_START_HINT}"),
    ("failed to connect", f"the connection failed; if the address is right, {_TLS_HINT}"),
)


class CallFailed(Exception):
    """One attempt on one replica."""

    def __init__(self, code: StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code
        self.details = details

    @classmethod
    def of(cls, error: grpc.RpcError) -> CallFailed:
        return cls(error.code(), plain(error.details() or error.code().name))

    def explanation(self) -> str:
        if self.code == StatusCode.UNIMPLEMENTED:
            return "it is not a dyncp service, or too old a one; check --scheduler-addr"
        if self.code in _FINAL or self.code in _FINAL_FOR_ONE_REPLICA:
            return self.details
        if self.code == StatusCode.DEADLINE_EXCEEDED:
            return _SILENT
        known = (text for fragment, text in _EXPLANATIONS if fragment in self.details.lower())
        return next(known, self.details[:200])


@dataclass(frozen=True)
class Target:
    """A service's replicas, and how to reach them."""

    addresses: tuple[str, ...]
    timeout_seconds: float
    token: str | None = field(default=None, repr=False)
    credentials: grpc.ChannelCredentials | None = None
    server_name: str | None = None


class Link:
    """One channel to one replica. Its calls raise CallFailed."""

    def __init__(self, target: Target, address: str) -> None:
        self.address = address
        options = client_options(target.timeout_seconds)
        if target.server_name:
            options.append(("grpc.ssl_target_name_override", target.server_name))
        name = f"dns:///{address}"  # or a host called "unix" or "dns" would be read as a scheme
        if target.credentials:
            self._channel = grpc.secure_channel(name, target.credentials, options)
        else:
            self._channel = grpc.insecure_channel(name, options)
        self._stub = SchedulerStub(self._channel)  # type: ignore[no-untyped-call]
        self._metadata = [("authorization", f"Bearer {target.token}")] if target.token else []

    def call(self, method: str, request: Any, timeout_seconds: float | None) -> Any:
        try:
            call = getattr(self._stub, method)
            return call(request, timeout=timeout_seconds, metadata=self._metadata)
        except grpc.RpcError as error:
            raise CallFailed.of(error) from None
        except ValueError as error:  # another thread closed the channel
            raise CallFailed(StatusCode.CANCELLED, str(error)) from None

    def close(self) -> None:
        self._channel.close()


class Connection:
    """Stays with a replica until it fails. Thread-safe.

    Every rank tries the replicas in the same order, so a job tends to gather on one, where each
    iteration is planned once and the stats are whole.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._index = 0
        self._link: Link | None = None

    def link(self) -> Link:
        with self._lock:
            if self.closed.is_set():
                raise ServiceError("the connection to the scheduler service has been closed")
            if self._link is None:
                self._link = Link(self.target, self.target.addresses[self._index])
            return self._link

    def call(self, method: str, request: Any) -> Any:
        return self.persist(lambda link, patience: link.call(method, request, patience))

    def persist(self, attempt: Callable[[Link, float], T]) -> T:
        """Repeats `attempt(link, patience_seconds)` over the replicas until the timeout."""
        addresses, timeout = self.target.addresses, self.target.timeout_seconds
        started = time.monotonic()
        failures: dict[str, CallFailed] = {}
        pause, attempts, warned = _FIRST_PAUSE_SECONDS, 0, False
        while (left := started + timeout - time.monotonic()) > 0 or not failures:
            link = self.link()
            try:
                # One silent replica must leave time for the others.
                return attempt(link, max(min(left, timeout / len(addresses)), 0.01))
            except CallFailed as failure:
                if failure.code in _FINAL:
                    raise _FINAL[failure.code](_describe({link.address: failure})) from None
                cut_short = failure.code == StatusCode.DEADLINE_EXCEEDED and left < timeout / 4
                if not (cut_short and link.address in failures):
                    failures[link.address] = failure
            self._move_on(link)
            if sum(f.code in _FINAL_FOR_ONE_REPLICA for f in failures.values()) == len(addresses):
                break
            if not warned and _WARN_AFTER_SECONDS < time.monotonic() - started < timeout:
                _log.warning("trying for up to %g s: %s", timeout, _describe(failures))
                warned = True
            attempts += 1
            if attempts % len(addresses):
                self.closed.wait(random.uniform(0, _FIRST_PAUSE_SECONDS))
            else:
                self.closed.wait(min(random.uniform(pause / 2, pause), left))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS, timeout / 8)
        raise final_error(failures, timeout)

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            link, self._link = self._link, None
        if link:
            link.close()

    def _move_on(self, failed: Link) -> None:
        with self._lock:
            if self._link is failed:
                self._link = None
                self._index = (self._index + 1) % len(self.target.addresses)
        failed.close()


def final_error(failures: dict[str, CallFailed], waited_seconds: float | None = None) -> DyncpError:
    """What to raise when no replica gave an answer."""
    for failure in failures.values():
        if kind := (_FINAL | _FINAL_FOR_ONE_REPLICA).get(failure.code):
            return kind(_describe(failures))
    within = f" within {waited_seconds:g} s" if waited_seconds else ""
    return ServiceError(f"no answer{within} from the {_describe(failures)}")


def _describe(failures: dict[str, CallFailed]) -> str:
    by_cause: dict[str, list[str]] = {}
    for address, failure in failures.items():
        by_cause.setdefault(failure.explanation(), []).append(address)
    causes = (f"at {', '.join(addresses)}: {cause}" for cause, addresses in by_cause.items())
    return "scheduler service " + "; ".join(causes)
