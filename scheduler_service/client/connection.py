"""A channel to one replica at a time, and the rules for moving to the next."""

from __future__ import annotations

import contextlib
import logging
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc
from grpc import StatusCode

from scheduler_service.errors import DyncpError, InputError, OutdatedServiceError, ServiceError
from scheduler_service.text import plain
from scheduler_service.wire.convert import UNKNOWN_SETTINGS, LaterSettings
from scheduler_service.wire.transport import REFUSAL_MARK, Address, client_options
from scheduler_service.wire.v1.scheduler_pb2_grpc import SchedulerStub

T = TypeVar("T")

_log = logging.getLogger(__name__)
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
_WARN_AFTER_SECONDS = 5.0
_PROBE_SECONDS = 0.5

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


class CallFailed(Exception):
    """One attempt on one replica. `refused` says that the details come from dyncp, not gRPC."""

    def __init__(
        self, code: StatusCode, details: str, *, refused: bool = False, unknown: Sequence[str] = ()
    ) -> None:
        super().__init__(details)
        self.code = code
        self.details = details
        self.refused = refused
        self.unknown = tuple(unknown)  # settings that the replica predates

    @classmethod
    def of(cls, error: grpc.RpcError, later: LaterSettings | None = None) -> CallFailed:
        metadata: Iterable[Any] = error.trailing_metadata() or ()
        refused = REFUSAL_MARK in map(tuple, metadata)
        if later and error.code() == StatusCode.INVALID_ARGUMENT:
            # The first release does not mark its refusals, and checks for unknown settings first.
            if later.after_first and not refused:
                return cls.outdated(later.after_first)
            if later.after_second and error.details() == UNKNOWN_SETTINGS:
                return cls.outdated(later.after_second)
        return cls(error.code(), plain(error.details() or error.code().name), refused=refused)

    @classmethod
    def outdated(cls, settings: Sequence[str]) -> CallFailed:
        details = f"it is too old to plan with {', '.join(settings)}; upgrade the service"
        return cls(StatusCode.FAILED_PRECONDITION, details, unknown=settings)

    def explanation(self, address: str) -> str:
        if self.code == StatusCode.UNIMPLEMENTED:
            return "it is not a dyncp service, or too old a one; check --scheduler-addr"
        if self.refused or self.code in _FINAL or self.code in _FINAL_FOR_ONE_REPLICA:
            return self.details
        if fault := _network_fault(address):
            return fault
        if self.code == StatusCode.DEADLINE_EXCEEDED:
            return _SILENT
        return (
            f"it is up, but the call failed ({self.details[:160]}); "
            "if that lasts, check that the --scheduler-tls flags match the service's"
        )


def _network_fault(address: str) -> str | None:
    """gRPC gives one status code to all of these, so ask the network itself."""
    parsed = Address.parse(address)
    try:
        probe = socket.create_connection((parsed.host, parsed.port), _PROBE_SECONDS)
    except (socket.gaierror, UnicodeError):
        return "the host name does not resolve; correct --scheduler-addr"
    except ConnectionRefusedError:
        return "connection refused; start `dyncp serve` there, or correct --scheduler-addr"
    except OSError:
        return "the host cannot be reached; check that it is up, the network and any firewall"
    with probe, contextlib.suppress(OSError):
        try:
            probe.shutdown(socket.SHUT_WR)
            probe.recv(1)  # a live process greets us or hangs up; a frozen one does neither
        except TimeoutError:
            return _SILENT
    return None


@dataclass(frozen=True)
class Target:
    """A service's replicas, and how to reach them."""

    addresses: tuple[str, ...]
    timeout_seconds: float
    token: str | None = field(default=None, repr=False)
    credentials: grpc.ChannelCredentials | None = None
    server_name: str | None = None


class _Process:
    """gRPC's threads do not survive a fork, and a child that calls it waits for them for ever."""

    dialled_by: int | None = None


def is_forked() -> bool:
    """Whether this process is a fork of one that had called a service."""
    return _Process.dialled_by not in (None, os.getpid())


def refuse_if_forked() -> None:
    if is_forked():
        raise ServiceError(
            "this process was forked from one that had called the scheduler service, and gRPC "
            "does not work after a fork; call from the parent, or use the `spawn` start method"
        )


class Channel:
    """To one replica. Its calls raise CallFailed."""

    def __init__(self, target: Target, address: str) -> None:
        refuse_if_forked()
        _Process.dialled_by = os.getpid()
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

    def call(
        self,
        method: str,
        request: Any,
        timeout_seconds: float | None,
        later: LaterSettings | None = None,
    ) -> Any:
        """`later` names the request's settings that an old replica would not know."""
        try:
            call = getattr(self._stub, method)
            return call(request, timeout=timeout_seconds, metadata=self._metadata)
        except grpc.RpcError as error:
            raise CallFailed.of(error, later) from None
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
        self._channel: Channel | None = None

    def channel(self) -> Channel:
        refuse_if_forked()  # before the lock, which a thread of the parent may have held
        with self._lock:
            if self.closed.is_set():
                raise ServiceError("the connection to the scheduler service has been closed")
            if self._channel is None:
                self._channel = Channel(self.target, self.target.addresses[self._index])
            return self._channel

    def persist(self, attempt: Callable[[Channel, float], T]) -> T:
        """Repeats `attempt(channel, patience_seconds)` over the replicas until the timeout."""
        addresses, timeout = self.target.addresses, self.target.timeout_seconds
        started = time.monotonic()
        failures: dict[str, CallFailed] = {}
        pause, attempts, warned = _FIRST_PAUSE_SECONDS, 0, False
        while (left := started + timeout - time.monotonic()) > 0 or not failures:
            channel = self.channel()
            try:
                # One silent replica must leave time for the others.
                return attempt(channel, max(min(left, timeout / len(addresses)), 0.01))
            except CallFailed as failure:
                if failure.code in _FINAL:
                    raise _FINAL[failure.code](_describe({channel.address: failure})) from None
                cut_short = failure.code == StatusCode.DEADLINE_EXCEEDED and left < timeout / 4
                if not (cut_short and channel.address in failures):
                    failures[channel.address] = failure
            self.move_on(channel)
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
            channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def move_on(self, failed: Channel) -> None:
        with self._lock:
            if self._channel is failed:
                self._channel = None
                self._index = (self._index + 1) % len(self.target.addresses)
        failed.close()


def final_error(failures: dict[str, CallFailed], waited_seconds: float | None = None) -> DyncpError:
    """What to raise when no replica gave an answer."""
    for failure in failures.values():
        if failure.unknown:
            return OutdatedServiceError(_describe(failures), failure.unknown)
        if kind := (_FINAL | _FINAL_FOR_ONE_REPLICA).get(failure.code):
            return kind(_describe(failures))
    within = f" within {waited_seconds:g} s" if waited_seconds else ""
    return ServiceError(f"no answer{within} from the {_describe(failures)}")


def _describe(failures: dict[str, CallFailed]) -> str:
    by_cause: dict[str, list[str]] = {}
    for address, failure in failures.items():
        by_cause.setdefault(failure.explanation(address), []).append(address)
    causes = (f"at {', '.join(addresses)}: {cause}" for cause, addresses in by_cause.items())
    return "scheduler service " + "; ".join(causes)
