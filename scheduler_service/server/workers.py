"""The event loop's handles on worker processes, and the turns in which callers get them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import struct
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from grpc import StatusCode

from scheduler_service.errors import DyncpError
from scheduler_service.server import fork_server
from scheduler_service.server.faults import Refusal
from scheduler_service.server.settings import ServerSettings
from scheduler_service.server.tasks import Tasks
from scheduler_service.wire import limits

T = TypeVar("T")

_Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_SIZE = struct.Struct("!i")  # frames as in multiprocessing.connection, which workers use
_SPARE_WORKERS = 2


class ForkServer:
    """Make it before gRPC and the event loop start. It ends with the `with` block."""

    def __init__(self, load: Callable[[], Tasks], settings: ServerSettings) -> None:
        self._status, status = socket.socketpair()
        self._orders, orders = socket.socketpair()
        self._stream: _Stream | None = None
        self._pid = os.fork()
        os.setpgid(self._pid, 0)  # on both sides, so that neither has to wait for the other
        if self._pid == 0:
            self._status.close()
            self._orders.close()
            fork_server.run(load, settings, status, orders)
        status.close()
        orders.close()
        self._orders.setblocking(False)

    async def status(self) -> Any:
        """The next message of `fork_server.run`. Raises its error, or when it has died."""
        if self._stream is None:
            self._stream = await asyncio.open_connection(sock=self._status)
            self._stream[1].write(b"+")
        try:
            message = await _receive(self._stream[0])
        except (EOFError, OSError):
            raise DyncpError(
                "the process that holds the data was killed; "
                "if memory ran out, give the service more, and start it again"
            ) from None
        if isinstance(message, Exception):
            raise message
        return message

    async def fork(self) -> tuple[_Stream, _Stream]:
        """A new worker's stream of calls, and its lifeline."""
        (calls, their_calls), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        with their_calls, their_lifeline:
            try:
                theirs = [their_calls.fileno(), their_lifeline.fileno()]
                socket.send_fds(self._orders, [b"+"], theirs)
            except OSError:
                calls.close()
                lifeline.close()
                raise Refusal(StatusCode.UNAVAILABLE, "it is busy starting other work") from None
        connect = asyncio.open_connection
        return await connect(sock=calls), await connect(sock=lifeline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # only a zombie is left
            os.killpg(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


class Worker:
    """One process, forked at the first call and again after it has ended. One call at a time."""

    def __init__(self, forks: ForkServer) -> None:
        self._forks = forks
        self._streams: tuple[_Stream, _Stream] | None = None

    async def call(self, what: str, task: Callable[..., T], *arguments: Any) -> T:
        """Runs a method of `Tasks`, or raises a Refusal about `what`. Cancelling kills the work."""
        if self._streams and self._streams[0][0].at_eof():
            self.stop()
        self._streams = self._streams or await self._forks.fork()
        (reader, writer), (lifeline, _) = self._streams
        try:
            request = pickle.dumps((what, task, arguments))
            writer.writelines([_SIZE.pack(len(request)), request])
            answer: T | Refusal = await _receive(reader)
        except (EOFError, OSError):
            cause = (await lifeline.read()).decode() or "was cut short"
            self.stop()
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"{what} {cause}") from None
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


async def _receive(reader: asyncio.StreamReader) -> Any:
    (size,) = _SIZE.unpack(await reader.readexactly(_SIZE.size))
    return pickle.loads(await reader.readexactly(size))


class Turns:
    """Lends workers to calls that belong to no job.

    A connection gets one at a time and a host a few, so a caller with many requests waits behind
    itself. The kernel shares the cores between the workers that are lent.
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
