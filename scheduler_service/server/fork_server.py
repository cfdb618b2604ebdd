"""The fork server: the process that loads the data, and then forks, meters and kills the workers.

Workers are forked so that they share the lengths and the compiled planner. gRPC's process cannot
fork safely, so this child of it does.

multiprocessing's forkserver does not fit here. It can load data only by importing a module, does
not pass on that module's errors, and silently loads the data again after it has been killed.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import pickle
import selectors
import signal
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn, Self

import psutil
from grpc import StatusCode

from scheduler_service.errors import DyncpError
from scheduler_service.planning import warm_up
from scheduler_service.server.faults import Refusal, as_refusal
from scheduler_service.server.settings import ServerSettings
from scheduler_service.server.tasks import Tasks

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_SIZE = struct.Struct("!i")  # frames as in multiprocessing.connection, which workers use
_METER_SECONDS = 0.05  # a worker can fill about 100 MB in this time


class ForkServer:
    """Make it before gRPC and the event loop start. It ends with the `with` block."""

    def __init__(self, load: Callable[[], Tasks], settings: ServerSettings) -> None:
        self._status, status = socket.socketpair()
        self._orders, orders = socket.socketpair()
        self._stream: Stream | None = None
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
            message = await receive(self._stream[0])
        except (EOFError, OSError):
            raise DyncpError(
                "the process that holds the data was killed; "
                "if memory ran out, give the service more, and start it again"
            ) from None
        if isinstance(message, Exception):
            raise message
        return message

    async def fork(self) -> tuple[Stream, Stream]:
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


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    content = pickle.dumps(message)
    writer.writelines([_SIZE.pack(len(content)), content])


async def receive(reader: asyncio.StreamReader) -> Any:
    (size,) = _SIZE.unpack(await reader.readexactly(_SIZE.size))
    return pickle.loads(await reader.readexactly(size))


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
