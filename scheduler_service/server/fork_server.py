"""The process that holds the data and the planner, and forks, meters and kills the workers.

A thread can be neither stopped nor given memory of its own, so all real work runs in processes.
They are forked, to share the lengths and the compiled planner, and from here, because gRPC's
process cannot fork safely. `workers.py` is the other end of every socket.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import selectors
import signal
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil
from grpc import StatusCode

from scheduler_service.errors import DyncpError
from scheduler_service.planning import warm_up
from scheduler_service.server.faults import Refusal, as_refusal
from scheduler_service.server.settings import ServerSettings
from scheduler_service.server.tasks import Tasks

_METER_SECONDS = 0.05  # a worker can fill about 100 MB in this time


def run(
    load: Callable[[], Tasks],
    settings: ServerSettings,
    status: socket.socket,
    orders: socket.socket,
) -> NoReturn:
    """Begins at a byte on `status`.

    It answers there with the datasets, then with None once it takes `orders`; or with an error.
    """
    try:
        # The service drains on these, and needs its workers until it has.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        status.recv(1)  # so that a wrong address is reported before any indexing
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
        _Supervisor(tasks, settings, status, orders).run()
    finally:
        _end_all()


def _die_with_service(status: socket.socket) -> None:
    with contextlib.suppress(OSError):
        status.recv(1)
    _end_all()


def _end_all() -> NoReturn:
    """This process leads a group, which holds the workers and nothing else."""
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


@dataclass(frozen=True)
class _Child:
    process: psutil.Process
    lifeline: socket.socket  # the service closes it to end the worker, and we write why it ended


class _Supervisor:
    def __init__(
        self, tasks: Tasks, settings: ServerSettings, status: socket.socket, orders: socket.socket
    ) -> None:
        self._tasks, self._settings = tasks, settings
        self._status, self._orders = status, orders
        self._children: dict[int, _Child] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(orders, selectors.EVENT_READ)

    def run(self) -> None:
        while True:
            for key, _ in self._selector.select(_METER_SECONDS if self._children else None):
                if key.fileobj is self._orders:
                    self._fork(*socket.recv_fds(self._orders, 1, 2)[1])
                else:
                    self._end(key.data)
            for pid in list(self._children):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    self._report(pid, self._cause(os.waitstatus_to_exitcode(status)))
            self._meter()

    def _fork(self, calls: int, lifeline: int) -> None:
        line = socket.socket(fileno=lifeline)
        try:
            pid = os.fork()
        except OSError as error:
            _tell(line, f"could not start ({error.strerror}); allow the service more processes")
        else:
            if pid == 0:
                try:
                    lines = [child.lifeline for child in self._children.values()]
                    for each in (line, self._status, self._orders, *lines):
                        each.close()
                    _work(Connection(calls), self._tasks, self._settings)
                finally:
                    os._exit(0)
            self._children[pid] = _Child(psutil.Process(pid), line)
            self._selector.register(line, selectors.EVENT_READ, pid)
        os.close(calls)

    def _meter(self) -> None:
        """Workers share one budget, and the largest pays when it is spent."""
        inherited = _private_bytes(psutil.Process())
        grown = {
            pid: max(_private_bytes(child.process) - inherited, 0)
            for pid, child in self._children.items()
        }
        while sum(grown.values()) > self._settings.work_bytes:
            largest = max(grown, key=grown.__getitem__)
            self._end(
                largest,
                f"ran out of memory at {grown.pop(largest) / 2**30:.2f} GiB, as all work shares "
                f"{self._settings.work_gib:g} GiB; ask for less, or raise the service's --work-gib",
            )

    def _cause(self, exit_code: int) -> str:
        if exit_code == -signal.SIGPROF:
            return (
                f"was stopped after {self._settings.work_seconds:g} s of CPU time; "
                "ask for less, or raise the service's --work-seconds"
            )
        how = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
        return f"lost its process ({how}); if memory ran out, give the service more"

    def _end(self, pid: int, cause: str = "") -> None:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        self._report(pid, cause)

    def _report(self, pid: int, cause: str) -> None:
        lifeline = self._children.pop(pid).lifeline
        self._selector.unregister(lifeline)
        _tell(lifeline, cause)


def _tell(lifeline: socket.socket, cause: str) -> None:
    with lifeline, contextlib.suppress(OSError):
        lifeline.sendall(cause.encode())


def _private_bytes(process: psutil.Process) -> int:
    """Mapped files are left out: all workers share them, and the kernel can drop them."""
    try:
        memory = process.memory_info()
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
