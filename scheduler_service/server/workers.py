"""The service's handles on the worker processes that do all its planning, indexing and fitting.

A thread can be neither stopped nor given memory of its own, so this work runs in processes.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import pickle
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from grpc import StatusCode

from scheduler_service.server.faults import Refusal
from scheduler_service.server.fork_server import ForkServer, Stream, receive, send
from scheduler_service.wire import limits

T = TypeVar("T")

_log = logging.getLogger(__name__)
_RETRY_PAUSES_SECONDS = (0, 0.2, 1)
_RETRY_SECONDS = 15
_SPARE_WORKERS = 2


class _WorkerDied(Exception):
    """A worker crashed, was killed from outside, or could not be forked."""


class Worker:
    """One process, forked at the first call and again after it has ended. One call at a time."""

    def __init__(self, forks: ForkServer) -> None:
        self._forks = forks
        self._streams: tuple[Stream, Stream] | None = None

    async def call(self, what: str, task: Callable[..., T], *arguments: Any) -> T:
        """Runs a method of `Tasks`, or raises a Refusal about `what`. Cancelling kills the work.

        If the process dies other than by one of the service's own limits, a new one tries again.
        A plan is a pure function, so it comes out the same; a job's cost fit starts afresh.
        """
        started, deaths = time.monotonic(), 0
        while True:
            try:
                return await self._attempt(what, task, arguments)
            except _WorkerDied as death:
                deaths += 1
                # If each attempt takes long, give up early. Otherwise the client would time out
                # first, and never learn the cause.
                is_late = deaths > 1 and time.monotonic() - started > _RETRY_SECONDS
                if deaths > len(_RETRY_PAUSES_SECONDS) or is_late:
                    message = f"{what} failed {deaths} times in a row: it {death}"
                    raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message) from None
                _log.warning("trying again, since %s %s", what, death)
            await asyncio.sleep(_RETRY_PAUSES_SECONDS[deaths - 1])

    async def _attempt(self, what: str, task: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if self._streams and self._streams[0][0].at_eof():
            self.stop()
        self._streams = self._streams or await self._forks.fork()
        (reader, writer), (lifeline, _) = self._streams
        try:
            send(writer, (what, task, arguments))
            answer: T | Refusal = await receive(reader)
        except (EOFError, OSError):
            try:
                told = await lifeline.read()
            finally:
                self.stop()
            cause, over_limit = pickle.loads(told) if told else ("was cut short", False)
            if over_limit:
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"{what} {cause}") from None
            raise _WorkerDied(cause) from None
        except BaseException:
            self.stop()
            raise
        if isinstance(answer, Refusal):
            raise answer
        return answer

    def stop(self) -> None:
        for _, writer in self._streams or ():
            writer.transport.abort()
        self._streams = None


class WorkerPool:
    """A pool of workers for `PlanLengths` calls, which belong to no job.

    A connection gets one at a time and a host a few, so a caller with many requests delays only
    its own. The operating system shares the cores between the workers in use.
    """

    def __init__(self, forks: ForkServer) -> None:
        self._forks = forks
        self._spare: list[Worker] = []
        self._calls: Counter[str] = Counter()  # by host, those that wait included
        self._gates: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def take(self, peer: str) -> AsyncIterator[Worker]:
        """`peer` is gRPC's name for a connection, which ends in its port."""
        host = peer.rpartition(":")[0]
        if self._calls[host] >= limits.MAX_WAITING_BATCHES:
            raise Refusal(
                StatusCode.UNAVAILABLE,
                f"{limits.MAX_WAITING_BATCHES} batches from this host are waiting; send fewer",
            )
        self._calls += Counter([host])
        try:
            async with (
                self._gate(peer, 1),
                self._gate(host, limits.MAX_PLANNING_BATCHES // 4),
                self._gate("all", limits.MAX_PLANNING_BATCHES),
            ):
                worker = self._spare.pop() if self._spare else Worker(self._forks)
                try:
                    yield worker
                finally:
                    self._spare.append(worker)
                    if len(self._spare) > _SPARE_WORKERS:
                        self._spare.pop(0).stop()
        finally:
            self._calls -= Counter([host])

    def _gate(self, name: str, width: int) -> asyncio.Semaphore:
        return self._gates.setdefault(name, asyncio.Semaphore(width))
