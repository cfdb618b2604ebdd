"""The worker processes that do all of the service's planning, indexing and fitting.

A thread can be neither stopped nor given memory of its own, so this work runs in processes. They
are forked, to share the lengths and the compiled planner. gRPC's process cannot fork safely, so a
child of it, the fork server, loads the data, and then forks, meters and kills the workers.

multiprocessing's forkserver does not fit here. It can load data only by importing a module, does
not pass on that module's errors, and silently loads the data again after it has been killed.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import selectors
import signal
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn, Self, TypeVar
from weakref import WeakValueDictionary

import psutil
from grpc import StatusCode

from scheduler_service.errors import DyncpError
from scheduler_service.planning import warm_up
from scheduler_service.server.faults import Refusal, as_refusal
from scheduler_service.server.settings import ServerSettings
from scheduler_service.server.tasks import Tasks
from scheduler_service.wire import limits

T = TypeVar("T")

_log = logging.getLogger(__name__)
_Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_SIZE = struct.Struct("!i")  # frames as in multiprocessing.connection, which workers use
_METER_SECONDS = 0.05  # a worker can fill about 100 MB in this time
_RETRY_PAUSES_SECONDS = (0, 0.2, 1)
_RETRY_SECONDS = 15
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
            _run_fork_server(load, settings, status, orders)
        status.close()
        orders.close()
        self._orders.setblocking(False)

    async def status(self) -> Any:
        """The next message of `_run_fork_server`. Raises its error, or when it has died."""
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
        """Forks a worker. Returns the stream for its calls, and a second one, its *lifeline*.

        Closing the lifeline kills the worker. If the worker ends first, the cause is written to it.
        """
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


class _WorkerDied(Exception):
    """A worker crashed, was killed from outside, or could not be forked."""


class Worker:
    """One process, forked at the first call and again after it has ended. One call at a time."""

    def __init__(self, forks: ForkServer) -> None:
        self._forks = forks
        self._streams: tuple[_Stream, _Stream] | None = None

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
            request = pickle.dumps((what, task, arguments))
            writer.writelines([_SIZE.pack(len(request)), request])
            answer: T | Refusal = await _receive(reader)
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


async def _receive(reader: asyncio.StreamReader) -> Any:
    (size,) = _SIZE.unpack(await reader.readexactly(_SIZE.size))
    return pickle.loads(await reader.readexactly(size))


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


def _run_fork_server(
    load: Callable[[], Tasks],
    settings: ServerSettings,
    status: socket.socket,
    orders: socket.socket,
) -> NoReturn:
    """Starts to load when a byte arrives on `status`, and later forks for each of the `orders`.

    On `status` it sends the datasets, and None once the planner is compiled; or else an error.
    """
    try:
        # The service drains on these, and needs its workers until it has.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        # Wait until the service has bound its port, so that a bad address fails before indexing.
        status.recv(1)
        threading.Thread(target=_die_with_service, args=[status], daemon=True).start()
        parent = Connection(os.dup(status.fileno()))
        try:
            tasks = load()
            parent.send(tasks.describe_datasets())
            warm_up()
        except Exception as error:
            known = error if isinstance(error, DyncpError) else as_refusal(error, "starting")
            parent.send(DyncpError(str(known)))
            threading.Event().wait()
        gc.freeze()  # or a worker's first full collection would copy every page
        parent.send(None)
        parent.close()
        _supervise(tasks, settings, status, orders)
    finally:
        _end_all()


def _die_with_service(status: socket.socket) -> None:
    with contextlib.suppress(OSError):
        status.recv(1)
    _end_all()


def _end_all() -> NoReturn:
    """Kills the fork server's process group, which holds it and the workers."""
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def _supervise(
    tasks: Tasks, settings: ServerSettings, status: socket.socket, orders: socket.socket
) -> NoReturn:
    lifelines: dict[int, socket.socket] = {}  # by the worker's process id
    selector = selectors.DefaultSelector()
    selector.register(orders, selectors.EVENT_READ)

    def fork(calls: int, lifeline: socket.socket) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            _tell(lifeline, f"could not start ({error.strerror}); allow the service more processes")
            return
        if pid == 0:
            try:
                for each in (lifeline, status, orders, *lifelines.values()):
                    each.close()
                _work(Connection(calls), tasks, settings)
            finally:
                os._exit(0)
        lifelines[pid] = lifeline
        selector.register(lifeline, selectors.EVENT_READ, pid)

    def forget(pid: int, cause: str, over_limit: bool) -> None:
        selector.unregister(lifelines[pid])
        _tell(lifelines.pop(pid), cause, over_limit)

    def kill(pid: int, cause: str = "") -> None:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        forget(pid, cause, over_limit=True)

    while True:
        for key, _ in selector.select(_METER_SECONDS if lifelines else None):
            if key.fileobj is orders:
                calls, lifeline = socket.recv_fds(orders, 1, 2)[1]
                fork(calls, socket.socket(fileno=lifeline))
                os.close(calls)
            else:
                kill(key.data)
        for pid in list(lifelines):
            ended, how = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(how)
                forget(pid, _cause(code, settings), over_limit=code == -signal.SIGPROF)
        # The workers share one memory budget. When it is spent, the largest is killed.
        inherited = _private_bytes(os.getpid())
        grown = {pid: max(_private_bytes(pid) - inherited, 0) for pid in lifelines}
        while sum(grown.values()) > settings.work_bytes:
            largest = max(grown, key=grown.__getitem__)
            kill(
                largest,
                f"ran out of memory at {grown.pop(largest) / 2**30:.2f} GiB, as all work shares "
                f"{settings.work_gib:g} GiB; ask for less, or raise the service's --work-gib",
            )


def _cause(exit_code: int, settings: ServerSettings) -> str:
    if exit_code == -signal.SIGPROF:
        return (
            f"was stopped after {settings.work_seconds:g} s of CPU time; "
            "ask for less, or raise the service's --work-seconds"
        )
    how = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
    return f"lost its process ({how}); if memory ran out, give the service more"


def _tell(lifeline: socket.socket, cause: str, over_limit: bool = False) -> None:
    with lifeline, contextlib.suppress(OSError):
        lifeline.sendall(pickle.dumps((cause, over_limit)))


def _private_bytes(pid: int) -> int:
    """A process's resident memory without mapped files, which all workers share."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:  # it has just ended
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


def _work(calls: Connection, tasks: Tasks, settings: ServerSettings) -> None:
    while True:
        what, task, arguments = calls.recv()
        # SIGPROF ends the process, even inside compiled code.
        signal.setitimer(signal.ITIMER_PROF, settings.work_seconds)
        try:
            answer = pickle.dumps(task(tasks, *arguments))
        except MemoryError:
            message = f"{what} ran out of memory; ask for less"
            answer = pickle.dumps(Refusal(StatusCode.RESOURCE_EXHAUSTED, message))
        except Exception as error:
            answer = pickle.dumps(as_refusal(error, what))
        calls.send_bytes(answer)
        del answer, arguments
